"""Preparing a job for a cluster."""
