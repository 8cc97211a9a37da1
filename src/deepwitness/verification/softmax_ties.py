"""Restates a property of a softmax's outputs on its logits, with the softmax's own rounding.

In exact arithmetic a softmax keeps the order of its logits, and a log-softmax their differences. In
float32, outputs tie if their logits are very close, or if both lie far below the largest.
"""

import torch
from torch import Tensor

FAR_BELOW = 80.0
"""Up to this distance below the largest logit, a float32 softmax does not underflow."""
MARGIN = 2e-5
"""How far rounding can move a logit within that distance: a few times `FAR_BELOW * 2 ** -24`."""


def with_softmax_rounding(
    matrix: Tensor, clauses: list[list[int]], outputs: int
) -> tuple[Tensor, list[list[int]]]:
    """Return rows and clauses on the logits that are met whenever the given ones are met.

    `matrix` has a row of weights for the inputs, the outputs and a constant. A clause is met if
    all its rows are at least 0. The new clauses say that an output lies far below another.
    """
    weights = matrix[:, -1 - outputs : -1]
    orders = {
        row: (int(row_weights.argmax()), int(row_weights.argmin()))
        for row, row_weights in enumerate(weights)
        if row_weights.count_nonzero() == 2 == matrix[row].count_nonzero()
    }
    ruled_out = {
        orders[clause[0]] for clause in clauses if len(clause) == 1 and clause[0] in orders
    }
    gaps: set[tuple[int, int]] = set()
    for clause in clauses:
        stated = {orders[row] for row in clause if row in orders}
        for row in clause:
            if row not in orders:
                tiny = weights[row].nonzero()[:, 0].tolist()
                gaps |= {(top, low) for low in tiny for top in range(outputs) if top != low}
                continue
            # "high >= low" holds by a tie only if both are far below the largest output, which
            # therefore is none that the clause puts at or below `high`.
            high, low = orders[row]
            may_be_largest = (
                top for top in range(outputs) if top != high and (high, top) not in stated
            )
            gaps |= {(top, low) for top in may_be_largest}
    gaps -= ruled_out
    added = matrix.new_zeros(len(gaps), matrix.shape[1])
    for row, (top, low) in zip(added, sorted(gaps), strict=True):
        row[top - 1 - outputs], row[low - 1 - outputs], row[-1] = 1, -1, -FAR_BELOW
    widened = matrix.clone()
    widened[:, -1] += MARGIN * weights.abs().sum(1)
    added_clauses = [[row] for row in range(len(matrix), len(matrix) + len(added))]
    return torch.cat([widened, added]), [*clauses, *added_clauses]
