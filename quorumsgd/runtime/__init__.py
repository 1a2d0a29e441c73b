"""Turns a config into running servers and workers."""
