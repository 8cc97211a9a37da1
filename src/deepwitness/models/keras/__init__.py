"""Translates Keras files into PyTorch modules, from their stored configuration and weights."""
