"""Training methods, one to a file, and the model arithmetic that they share."""
