"""Devices, GPUs and the settings of torch that concern them."""
