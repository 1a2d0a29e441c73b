"""How tasks and results are encoded between a server and its workers."""
