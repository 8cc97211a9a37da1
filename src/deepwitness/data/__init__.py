"""Reading inputs and labels, and fitting them to a model. Internal."""
