"""Regions whose inputs are made from parameters: transformations, latent codes and text edits."""
