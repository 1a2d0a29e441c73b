"""Who checks the workers' work. A new verifier is one file here, and a line in `launch/build_server.py`."""
