"""The concepts that every other package is written against. Internal."""
