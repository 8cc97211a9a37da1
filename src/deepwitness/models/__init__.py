"""Users' models, imported into the graph and checked against their own runtimes. Internal."""
