"""What the operating system gives: time, files and processes. Nothing here imports torch."""
