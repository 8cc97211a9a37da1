"""Fusions replace a pattern of nodes by one node that computes the same.

That saves passes over memory, and gives an exported activation the neurons of the original. A
fusion gets the pattern's last node, and returns the nodes that replace it, or None. The pattern's
other nodes are then pruned, unless something else reads them.
"""

from deepwitness.models.onnx.twin.fusions.activations import fuse_activation
from deepwitness.models.onnx.twin.fusions.layers import (
    fuse_attention,
    fuse_layer_norm,
    fuse_linear,
    fuse_nan_guard,
    fuse_norm_parameters,
)
from deepwitness.models.onnx.twin.fusions.quantised import compute_in_integers, restore_relu

FUSIONS = (
    restore_relu,
    compute_in_integers,
    fuse_activation,
    fuse_layer_norm,
    fuse_norm_parameters,
    fuse_nan_guard,
    fuse_attention,
    fuse_linear,
)
