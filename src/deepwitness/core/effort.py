"""How much attack a seed must have had before it counts as having withstood one.

Effort is counted in changed inputs that an attack without gradients has tried.
"""

from collections.abc import Mapping
from typing import Any

GRADIENT_STEPS = 10
"""A seed counts as attacked after this many steps along a gradient that is not zero."""
MINIMUM = 200
"""Where there is no gradient, it counts as attacked after this many changed inputs."""
PER_GRADIENT_STEP = MINIMUM / GRADIENT_STEPS


def unattacked_rows(findings: Mapping[str, Any], seeds: int) -> set[int]:
    """Return the seeds for which a suite's findings do not show the minimum of attack.

    A run that was killed early has recorded nothing. Findings without the key `set_aside` come
    from a version that had no minimum, so there a seed counts only if its attack ran to its end.
    """
    rows = {*findings.get("unattacked", range(seeds))}
    return rows if "set_aside" in findings else rows | {*findings.get("unfinished", ())}
