"""Reading pictures, and giving them the size and the channels that a model takes."""
