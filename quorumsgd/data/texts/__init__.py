"""The parts of the data set `text`: from a file to records, to tokens on disk, to batches."""
