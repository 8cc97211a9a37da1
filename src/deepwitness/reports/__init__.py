"""Results, terminal output, reports and exports, all read from a stored suite without the model."""
