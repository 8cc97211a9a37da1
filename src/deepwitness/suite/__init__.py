"""The suite: one SQLite file that stores a run's inputs, tests and proofs.

docs/reference/suite-format.md describes the format.
"""
