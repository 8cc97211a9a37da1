"""Reading inputs and labels, and fitting them to a model. `load_data` is the entry point."""
