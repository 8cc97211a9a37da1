"""Reading texts and recordings, which are inputs of different lengths."""
