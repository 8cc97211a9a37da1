"""A network as a small graph of operators, whichever framework it came from.

`builder` makes the graph, `network` holds and runs it, and `ops` has the operators. The other
modules derive something from a graph. This package is internal.
"""
