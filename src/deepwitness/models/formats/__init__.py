"""Readers of the text formats that verification tools use for networks."""
