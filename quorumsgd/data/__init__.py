"""Data sets, one to a file, and how their samples reach the workers."""
