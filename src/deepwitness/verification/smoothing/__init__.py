"""Randomised smoothing: CERTIFY of Cohen, Rosenfeld and Kolter (2019).

The *smoothed model* gives the answer that the user's model gives most often under Gaussian noise.
A *draw* is one run of the user's model on a noisy input, and its answer is a *vote*. Everything
that is certified here is about the smoothed model, and holds with a stated confidence.
"""
