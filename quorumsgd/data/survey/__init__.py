"""How sites with private data agree on its columns, classes and scaling before the model is built."""
