"""How a server's requests reach its peers: by direct calls, or over TensorPipe RPC."""
