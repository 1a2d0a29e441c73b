"""What several servers do together."""
