"""Regions of edited texts. `words` and `python` find what can be edited, and `region` edits it."""
