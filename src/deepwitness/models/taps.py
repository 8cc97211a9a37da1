"""The activation calls of a model that runs in its own runtime, and not as our graph."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from torch import Tensor

from deepwitness.core.budget import Cost
from deepwitness.graph.network import CALL_COST, VALUE_COST
from deepwitness.graph.ops.activations import Activation, Clip

Visitor: TypeAlias = Callable[[Hashable, Tensor], None]
"""Is given a call site's key, and the values that enter it, which it may keep."""


@dataclass(frozen=True)
class Flow:
    """What a tensor that depends on the input has come through. Sets of taps are bit masks."""

    taps: int = 0
    hidden: int = 0
    """Those of the taps whose results have since been computed on, and not just moved or scaled."""
    weighted: int = 0
    """Those that a layer with weights has read since."""
    raw: bool = True
    """Whether nothing has been computed at all."""
    channels: tuple[int, bool] = (0, True)
    """How many the last layer with weights made, and whether they may lie last."""
    ragged: bool = False
    """Whether its shape depends on the input's values."""
    ranked: bool = False
    """Whether each row has been sorted or cut to its top k, and not been mixed since."""

    @classmethod
    def joined(cls, flows: Iterable["Flow"]) -> "Flow":
        first, *others = flows
        for other in others:
            first = Flow(
                first.taps | other.taps,
                first.hidden | other.hidden,
                first.weighted | other.weighted,
                first.raw and other.raw,
                first.channels if first.channels[0] else other.channels,
                first.ragged or other.ragged,
                first.ranked and other.ranked,
            )
        return first

    def computed(self, channels: tuple[int, bool] | None = None) -> "Flow":
        """After a call that computes; with `channels`, after a layer with weights."""
        flow = replace(self, hidden=self.taps, raw=False)
        return flow if channels is None else replace(flow, weighted=self.taps, channels=channels)

    def permuted(self) -> "Flow":
        return replace(self, channels=(self.channels[0], True))


@dataclass(frozen=True)
class Tap:
    """One call site of an activation function or of a softmax."""

    key: Hashable
    """The same in every run."""
    source: str
    op: Activation | None
    """None for a softmax."""
    values: Tensor
    """As the model has them, with the batch on any axis."""
    flow: Flow
    """Of those values."""
    calls: int
    """How many came before it."""


@dataclass
class Survey:
    """What one run was seen to do."""

    taps: list[Tap] = field(default_factory=list)
    passed_over: set[Hashable] = field(default_factory=set)
    """The keys of calls that look like taps, but have no neurons."""
    outputs: Tensor | None = None
    flow: Flow = field(default_factory=Flow)
    """Of the outputs."""
    lost: bool = False
    """Whether values have left our sight, so that any tap may lead to the outputs."""
    branches: bool = False
    """Whether the model looked at a value, and so may take another way for another input."""
    warnings: list[str] = field(default_factory=list)
    input_gain: float = 1.0
    """By how much the raw input was scaled."""
    calls: int = 0
    values: int = 0
    products: int = 0

    def add_call(self, values: int = 0, fan_in: int = 1) -> None:
        self.calls += 1
        self.values += values
        self.products += values * fan_in

    def add_tap(
        self, key: Hashable, source: str, op: Activation | None, values: Tensor, flow: Flow
    ) -> Flow:
        """Returns the flow of the call's result."""
        self.taps.append(Tap(key, source, op, values, flow, self.calls))
        after = flow if op is None else flow.computed()
        return replace(after, taps=after.taps | 1 << len(self.taps) - 1)

    def hidden(self, probability: bool) -> list[Tap]:
        """As in the graph, neither the output's own activation is, nor a clip of the raw input.

        Where the output is a `probability`, all that follows the last weights is its own.
        """
        inner = self.flow.weighted if probability else self.flow.hidden
        if self.lost:
            inner |= ~self.flow.taps
        return [
            tap
            for index, tap in enumerate(self.taps)
            if inner >> index & 1 and tap.op and not (isinstance(tap.op, Clip) and tap.flow.raw)
        ]

    def cost(self, inputs: int) -> Cost:
        return Cost((self.products + VALUE_COST * self.values) / inputs + 1, CALL_COST * self.calls)
