"""Moved to processes.py. This file goes once nothing imports it."""

from quorumsgd.system.processes import exit_now, in_child

__all__ = ["exit_now", "in_child"]
