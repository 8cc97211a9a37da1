"""Reads and runs users' models, and gives access to their neurons. Internal."""
