"""Users' models: their readers, their runtimes, and the views of them. Internal."""
