"""Attacks, one to a file: on the gradient, on the data, or on the wire."""
