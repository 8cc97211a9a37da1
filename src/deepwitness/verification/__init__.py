"""Complete verification by branch and bound, and the questions that it answers.

Every question becomes a `problem.Problem`, which an `attempt.Attempt` decides step by step. The
other modules pose problems, or share a budget among many. This package is internal.
"""
