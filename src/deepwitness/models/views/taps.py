"""The record of which activation functions a model calls when it runs in its own runtime.

A tap is one call site of an activation function or a softmax. A survey lists the taps of one run. A
flow records what a tensor has passed through, which separates hidden layers from the output's own
activation. The context is the model's inputs that no search varies.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from torch import Tensor

from deepwitness.core.budget import Cost
from deepwitness.graph.network import CALL_COST, VALUE_COST
from deepwitness.graph.ops.activations import Activation, Clip

Visitor: TypeAlias = Callable[[Hashable, Tensor], None]
"""A function that gets a tap's key and the values that enter it, which it may keep."""


def read_nothing(key: Hashable, values: Tensor) -> None:
    """The visitor for a run of which only the outputs matter. A model may then skip its taps."""


@dataclass(frozen=True)
class Flow:
    """What a tensor that depends on the input has passed through.

    A set of taps is a bit mask, in which bit i stands for `Survey.taps[i]`.
    """

    taps: int = 0
    hidden: int = 0
    """The taps whose results have since been computed on, and not just moved or scaled."""
    weighted: int = 0
    """The taps whose results a layer with weights has read since."""
    raw: bool = True
    """Whether nothing has been computed at all."""
    channels: tuple[int, bool] = (0, True)
    """How many channels the last layer with weights made, and whether they may be the last axis."""
    ragged: bool = False
    """Whether its shape depends on the input's values."""
    ranked: bool = False
    """Whether each row has been sorted or cut to its top k, and not been mixed since."""
    varied: bool = True
    """Whether it depends on the input that a search varies, and not only on the context."""

    @classmethod
    def joined(cls, flows: Iterable["Flow"]) -> "Flow":
        """Return the flow of a tensor that is made from tensors with these flows."""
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
                first.varied or other.varied,
            )
        return first

    def computed(self, channels: tuple[int, bool] | None = None) -> "Flow":
        """Return the flow after a call that computes; with `channels`, after one with weights."""
        flow = replace(self, hidden=self.taps, raw=False)
        return flow if channels is None else replace(flow, weighted=self.taps, channels=channels)

    def permuted(self) -> "Flow":
        return replace(self, channels=(self.channels[0], True))


@dataclass(frozen=True)
class Tap:
    """One call site of an activation function or of a softmax."""

    key: Hashable
    """Identifies the call site, and is the same in every run."""
    source: str
    """The layer's name in the user's model."""
    op: Activation | None
    """None for a softmax."""
    values: Tensor
    """The values that enter the call, in the model's layout, with the batch on any axis."""
    flow: Flow
    calls: int
    """The number of calls that came before it."""
    restore: Callable[[Tensor], Tensor] | None = None
    """If the call is a part of `op`: turns what enters the call into what enters `op`."""


@dataclass
class Survey:
    """The taps of one run, and the counts of its work."""

    taps: list[Tap] = field(default_factory=list)
    passed_over: set[Hashable] = field(default_factory=set)
    """The keys of calls that look like taps, but have no neurons."""
    written_out: dict[Hashable, Tap | None] = field(default_factory=dict)
    """The activations that are written out in several calls. Each stands under the key of its
    first call, and None under the keys of the others."""
    outputs: Tensor | None = None
    flow: Flow = field(default_factory=Flow)
    """The flow of the outputs."""
    lost: bool = False
    """Whether values could not be followed, so that any tap may lead to the outputs."""
    branches: bool = False
    """Whether the model looked at a value, and so may take another branch for another input."""
    reads_context: bool = False
    """Whether it looked at a value of the context."""
    warnings: list[str] = field(default_factory=list)
    input_gain: float = 1.0
    """By how much the raw input was scaled."""
    calls: int = 0
    values: int = 0
    products: int = 0

    def add_call(self, values: int = 0, fan_in: int = 1) -> None:
        """Count a call that computes this many `values`, each from `fan_in` products."""
        self.calls += 1
        self.values += values
        self.products += values * fan_in

    def add_tap(
        self, key: Hashable, source: str, op: Activation | None, values: Tensor, flow: Flow
    ) -> Flow:
        """Record a tap, and return the flow of the call's result."""
        self.taps.append(Tap(key, source, op, values, flow, self.calls))
        after = flow if op is None else flow.computed()
        return replace(after, taps=after.taps | 1 << (len(self.taps) - 1))

    def hidden(self, probability: bool) -> list[Tap]:
        """Return the taps of hidden layers: not the output's activation, or a clip of the input.

        If the output is a `probability`, all that follows the last weights belongs to the output.
        """
        inner = self.flow.weighted if probability else self.flow.hidden
        if self.lost:
            inner |= ~self.flow.taps
        taps = [
            tap
            for index, tap in enumerate(self.taps)
            if inner >> index & 1 and tap.op and not (isinstance(tap.op, Clip) and tap.flow.raw)
        ]
        return list(filter(None, (self.written_out.get(tap.key, tap) for tap in taps)))

    def cost(self, inputs: int) -> Cost:
        return Cost((self.products + VALUE_COST * self.values) / inputs + 1, CALL_COST * self.calls)
