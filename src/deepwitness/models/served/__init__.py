"""Models that a server runs, reached over the Open Inference Protocol."""
