"""Bounds on neuron values over a region, and the proofs that follow from them. Internal."""
