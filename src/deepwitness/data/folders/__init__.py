"""Listing the input files in a folder, and finding the label of each."""
