"""Sound bounds on a network's values over a region of inputs. This package is internal.

From the cheapest to the tightest, the methods are `intervals`, `crown_ibp`, `crown` and
`alpha_beta`. The last two work on a `flat_network`, which `lowering` makes from a graph. All bounds
are computed in float64 on the device of their box, and allow for the rounding of the user's own
runtime.
"""
