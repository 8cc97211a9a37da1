"""The network as a small graph of operators, whichever framework it came from. Internal."""
