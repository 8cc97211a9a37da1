"""The parts of the embedding task: its gallery, and its two rules for a failure."""
