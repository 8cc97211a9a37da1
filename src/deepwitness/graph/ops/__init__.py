"""Operators: a file per family, with its evaluation, interval rule and frozen linear form."""
