"""Feature-sensitive coverage (Park et al., PLDI 2023).

A feature is a function that the user names. A statement's context is the features that are running
when it is reached. These criteria require each branch or statement once in every context.
"""

from collections.abc import Iterator
from typing import Literal

from deepwitness.core.registry import require_parameter
from deepwitness.programs.criteria import criterion
from deepwitness.programs.feature_contexts import Contexts
from deepwitness.programs.requirements import Requirement


@criterion("feature-sensitive", on="features")
def feature_sensitive(
    contexts: Contexts, *, of: Literal["branch", "node"] = "branch", k: int = 1
) -> Iterator[Requirement]:
    """Every branch or node is reached within each sequence of the `k` innermost `--features`."""
    require_parameter(k >= 1, "feature-sensitive:k", "at least 1", k)
    return contexts.split(of, k, by_calls=False)


@criterion("call-path-sensitive", on="features")
def call_path_sensitive(
    contexts: Contexts, *, of: Literal["branch", "node"] = "branch", k: int = 1
) -> Iterator[Requirement]:
    """As `feature-sensitive`, and by each path of calls from the innermost feature."""
    require_parameter(k >= 1, "call-path-sensitive:k", "at least 1", k)
    return contexts.split(of, k, by_calls=True)
