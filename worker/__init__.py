"""The worker: it answers a server's request with a gradient, honestly or not."""
