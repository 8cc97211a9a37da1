"""Benchmarks. They print ratios measured in one run; docs/benchmarks.md holds the figures."""
