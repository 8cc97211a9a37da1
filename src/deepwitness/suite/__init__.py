"""The stored suite: one SQLite file. docs/reference/suite-format.md describes it. Internal."""
