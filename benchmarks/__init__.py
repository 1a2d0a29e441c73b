"""Speed, memory and accuracy, measured side by side. Run one with `python -m benchmarks.NAME`."""
