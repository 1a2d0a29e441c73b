"""Protects a training loop that runs under DDP or FSDP, with no server."""
