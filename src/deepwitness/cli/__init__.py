"""The command line: a thin layer over the public functions. Its modules are internal."""
