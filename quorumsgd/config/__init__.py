"""The config: its keys, how a file is read, and how `--set` changes it."""
