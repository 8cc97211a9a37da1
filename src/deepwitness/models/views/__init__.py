"""The three views of a model, which differ in how much of it deepwitness can see.

The graph view runs deepwitness's own copy of the network, and allows proofs. The tapped view runs
the model in its own runtime, and reads its neurons. The black-box view sees only the outputs.
"""
