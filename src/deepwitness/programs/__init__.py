"""Coverage, test generation and mutation testing for plain Python code.

`program.Program` reads the target into control-flow graphs and predicates, from which `criteria`
state the requirements. It rewrites the target so that a run records *marks*: numbers that stand for
a statement, a branch, a path or one evaluation of a predicate. A requirement is met when the marks
that it needs have been recorded.

Only the search in `generation` needs Z3, which the extra `code` installs. The public functions are
in `deepwitness.code`.
"""
