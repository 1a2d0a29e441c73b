"""Codecs, one to a file. Each sends the difference between a vector and its receiver's estimate of it."""
