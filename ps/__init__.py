"""The parameter server: its rounds, its roster of workers, its records and its replicas."""
