"""Showing and exporting what a stored suite holds. Nothing here runs a model. Internal."""
