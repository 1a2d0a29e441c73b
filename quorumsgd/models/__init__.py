"""Models, one to a file, and the losses."""
