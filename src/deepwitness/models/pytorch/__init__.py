"""Runs and observes PyTorch modules, and reads the files that hold them or their weights."""
