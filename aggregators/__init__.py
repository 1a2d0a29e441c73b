"""Aggregation rules and pre-aggregators, one to a file. They know tensors and nothing else."""
