"""Using a trained model: loading it, predicting for new samples, and exporting it."""
