"""Grids of runs, and reports on runs and grids."""
