"""The stored suite: one SQLite file. docs/suite-format.md describes it. Internal."""
