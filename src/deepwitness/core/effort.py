"""How much attack a seed must have had before it counts as having withstood one.

Effort is counted in changed inputs that an attack without gradients has tried.
"""

from collections.abc import Mapping
from typing import Any

GRADIENT_STEPS = 10
"""A seed is attacked after this many steps along a gradient that is not zero."""
MINIMUM = 200
"""Or after this many changed inputs, where there is no gradient."""
PER_GRADIENT_STEP = MINIMUM / GRADIENT_STEPS


def unattacked_rows(findings: Mapping[str, Any], seeds: int) -> set[int]:
    """Return the seeds for which a suite's findings do not show the minimum of attack.

    A run that was killed early has recorded nothing. A suite without `set_aside` was written
    before there was a minimum, so only an attack that ran to its end shows one there.
    """
    rows = {*findings.get("unattacked", range(seeds))}
    return rows if "set_aside" in findings else rows | {*findings.get("unfinished", ())}
