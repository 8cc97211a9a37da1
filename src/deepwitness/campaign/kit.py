"""What a worker needs to set up a campaign like the coordinator's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from torch import Tensor

from deepwitness.campaign.seed_states import SeedStates
from deepwitness.core.arrays import Array
from deepwitness.core.criterion import Criterion
from deepwitness.core.generator import Setting
from deepwitness.core.oracle import Evidence, Oracle
from deepwitness.core.region import Ball, Region
from deepwitness.models.loaded import LoadedModel
from deepwitness.oracles import ORACLES
from deepwitness.regions.rendered import Rendered, RenderedModel
from deepwitness.validity.base import Filter


def setting_for(
    model: LoadedModel, region: Region, oracle: Oracle, criteria: Sequence[Criterion]
) -> Setting:
    seen = RenderedModel(model, region) if isinstance(region, Rendered) else model
    return Setting(seen, region, oracle, criteria)


@dataclass(frozen=True)
class Brief:
    """Some seeds, and what is known of them."""

    region: Region
    predictions: Array
    expected: Array
    nearest: Array
    states: SeedStates
    rng: np.random.Generator


@dataclass(frozen=True)
class Kit:
    """All but the seeds. It travels once."""

    model: LoadedModel
    criteria: Sequence[Criterion]
    oracle_name: str
    evidence: Evidence
    first_scores: Tensor
    """What is usual for the model must not depend on which seeds a worker has."""
    sieve: Filter | None

    @classmethod
    def of(
        cls, model: LoadedModel, setting: Setting, oracle_name: str, sieve: Filter | None
    ) -> Self:
        oracle, nothing = setting.oracle, dict[str, Any](expected=None, seeds=None)
        evidence = replace(oracle.evidence, **nothing)
        return cls(model, setting.criteria, oracle_name, evidence, oracle.ties.first_scores, sieve)

    def setting(self, brief: Brief) -> Setting:
        region = brief.region
        inputs = (region.valid if isinstance(region, Rendered) else region).centres
        evidence = replace(self.evidence, expected=brief.expected, seeds=inputs.__getitem__)
        oracle = ORACLES.choose(self.oracle_name).build(evidence)
        oracle.ties.first_scores = self.first_scores
        return setting_for(self.model, region, oracle, self.criteria)


def around(region: Region, seeds: Array) -> Region:
    """The same region around only these seeds."""
    if isinstance(region, Rendered):
        valid = replace(region.valid, centres=region.valid.centres[seeds])
        return replace(region, valid=valid, codes=region.codes[seeds])
    assert isinstance(region, Ball)
    return replace(region, centres=region.centres[seeds])
