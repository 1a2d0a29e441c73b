"""Starting, watching and stopping a job on ssh hosts, Slurm or Kubernetes."""
