"""Symbolic execution: running a function on values that know how they depend on its arguments.

Each value holds its concrete value and a *term*, which is an expression over the arguments. Every
comparison is recorded as a *branch* of the run's path. An operation that has no term falls back to
the concrete value and records a *gap*, which rules out a proof.
"""
