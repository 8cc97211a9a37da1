"""The protocols and value types that every other package is written against."""
