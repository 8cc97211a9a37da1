"""Proofs that a segmenter's pixels keep their classes."""
