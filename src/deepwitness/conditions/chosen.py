"""`Conditions`: the conditions of a run, which it applies alone or combined.

*Severities* have shape (inputs, axes), with a column per condition and two for a translation. Those
of a movement or a drift are signed, since it has two directions. A *frame* says where a picture
lies within its padded input, in pixels: left, top, right and bottom.

Random numbers depend on the input's values. Equal rows of a table are different cases, which must
not share their draws, so each has a *repeat*: the number of equal rows before it. An input's *code*
is its frame if it is padded, its repeat if it is a row, and otherwise empty.
"""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, Self

import numpy as np
import torch
from numpy.random import RandomState
from torch import Tensor

from deepwitness.conditions import CONDITIONS
from deepwitness.conditions.condition import MOST_SEVERE, Condition, UnsuitedError
from deepwitness.conditions.geometry import in_fractions, warp
from deepwitness.conditions.input_form import PICTURES, TABLES, InputForm
from deepwitness.conditions.signals import Signal, portable, signal_of
from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.errors import InputError
from deepwitness.core.task import SpatialTask, Task

KIND = "conditions"


@dataclass(frozen=True)
class Conditions:
    """Changes inputs by conditions. It is also the renderer of the region of their severities."""

    names: tuple[str, ...]
    form: InputForm
    random_seed: int = 0
    switches = ()
    """The severities that are only on or off. There are none."""
    differentiable = False
    may_be_clipped = True

    @classmethod
    def from_description(cls, region: dict[str, Any]) -> Self:
        form = InputForm.from_description(region)
        return cls(tuple(region["conditions"]), form, region["random_seed"])

    def describe(self) -> dict[str, Any]:
        return {
            "kind": KIND,
            "radius": float(MOST_SEVERE),
            "conditions": list(self.names),
            "random_seed": self.random_seed,
            "inputs": self.form.describe(),
        }

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the built conditions, whose functions cannot be sent to a worker."""
        return {"names": self.names, "form": self.form, "random_seed": self.random_seed}

    def __getitem__(self, name: str) -> Condition:
        return self._built[name]

    @cached_property
    def _built(self) -> dict[str, Condition]:
        """Return the conditions in the order in which they are applied."""
        built = {name: CONDITIONS.restore(name, {}).build(self.form) for name in sorted(self.names)}
        return dict(sorted(built.items(), key=lambda item: item[1].stage))

    @cached_property
    def spans(self) -> dict[str, slice]:
        """Return the columns of the severities that belong to each condition."""
        ends = np.cumsum([0, *(self[name].axes for name in self.names)]).tolist()
        return {name: slice(ends[i], ends[i + 1]) for i, name in enumerate(self.names)}

    @cached_property
    def limits(self) -> tuple[Tensor, Tensor]:
        """Return the lowest and the highest value of each severity."""
        conditions = [self[name] for name in self.names]
        signed = [bool(each.directions) for each in conditions for _ in range(each.axes)]
        upper = torch.full((len(signed),), float(MOST_SEVERE))
        return torch.where(torch.tensor(signed), -upper, 0), upper

    @property
    def moves(self) -> bool:
        """Return whether any of the conditions moves a picture."""
        return any(self[name].matrix for name in self.names)

    def severities(self, name: str, severity: float | Array, inputs: Tensor) -> Array:
        """Return the severities of one condition alone. Each input draws a movement's direction."""
        severities = np.zeros((len(inputs), len(self.limits[0])), dtype=np.float32)
        condition, ways = self[name], np.zeros(len(inputs), dtype=int)
        if condition.matrix:
            seeds = [self.random_seed_of(name, one) for one in inputs]
            ways += [RandomState(seed).randint(2 * condition.axes) for seed in seeds]
        columns = self.spans[name].start + ways // 2
        severities[np.arange(len(inputs)), columns] = (-1) ** ways * severity
        return severities

    def random_seed_of(self, name: str, one_input: Tensor) -> int:
        """Return what a condition's `RandomState` is seeded with for one input."""
        return self.seed_for(name, signal_of(self.form, to_numpy(one_input)).checksum)

    def apply(self, inputs: Tensor, severities: Array, codes: Array | None = None) -> Tensor:
        """Return the changed inputs, in their range and on their grid, and on their device."""
        changed, rng = to_numpy(inputs).copy(), RandomState(0)
        if self.form.kind == TABLES:
            repeats = np.zeros(len(inputs), int) if codes is None else codes[:, 0]
            self._change_rows(changed, severities, repeats, rng)
            return torch.from_numpy(changed).to(inputs.device)
        for row in np.flatnonzero(severities.any(1)).tolist():
            signal = signal_of(self.form, changed[row], None if codes is None else codes[row])
            signal.write(self._changed(signal, severities[row], rng))
        return torch.from_numpy(changed).to(inputs.device)

    def __call__(self, seeds: Tensor, codes: Tensor, amounts: Tensor) -> Tensor:
        """Do as `apply` does, for the parts of a region's points."""
        return self.apply(seeds, to_numpy(amounts), code_array(codes))

    def moved(
        self, task: Task, expected: Array, severities: Array, frames: Array | None = None
    ) -> Array:
        """Return what is expected of the changed inputs. Boxes and masks move with the picture."""
        if not isinstance(task, SpatialTask) or self.form.kind != PICTURES:
            return expected
        expected, layout = expected.copy(), self.form.layout
        whole = [0, 0, layout.width, layout.height]
        for row in range(len(expected)):
            if (matrix := self._matrix(severities[row])) is None:
                continue
            left, top, right, bottom = whole if frames is None else frames[row].tolist()
            movement = in_fractions(matrix.double(), bottom - top, right - left)[0].numpy()
            placement = np.array([[right - left, 0, left], [0, bottom - top, top], [0, 0, 1]])
            placement = placement / [[layout.width], [layout.height], [1]]
            transform = placement @ movement @ np.linalg.inv(placement)
            padding = [] if frames is None else [frames[[row]] / (whole[2:] * 2)]
            expected[row] = task.moved(expected[[row]], transform[None, :2], *padding)[0]
        return expected

    def moved_labels(self, task: Task, expected: Array, codes: Tensor, amounts: Tensor) -> Array:
        """Do as `moved` does, for the parts of a region's points."""
        return self.moved(task, expected, to_numpy(amounts), code_array(codes))

    def strength(self, name: str, severity: float) -> str:
        """Return a condition's strength at a severity in words, such as "sigma 0.08"."""
        return self[name].strength_text(severity)

    def parts(self, severities: Array) -> list[dict[str, Any]]:
        """Return the `condition`, `severity` and `strength` of each change to one input."""
        parts = []
        for name, condition, values in self._active(severities):
            for axis in np.flatnonzero(values).tolist():
                severity = float(values[axis])
                strength = condition.strength_text(severity)
                if condition.directions:
                    strength = f"{strength} {condition.directions[axis][severity < 0]}".strip()
                parts.append({"condition": name, "severity": abs(severity), "strength": strength})
        return parts

    def words(self, amounts: Tensor) -> str:
        """Describe one input's changes, such as "contrast at severity 2 (factor 0.3)"."""
        return " and ".join(
            f"{part['condition']} at severity {part['severity']:.3g} ({part['strength']})"
            for part in self.parts(to_numpy(amounts))
        )

    def _active(self, severities: Array) -> Iterator[tuple[str, Condition, Array]]:
        """Yield the conditions that change one input, in their order, with their severities."""
        for name, condition in self._built.items():
            if (values := severities[self.spans[name]]).any():
                yield name, condition, values

    def _matrix(self, severities: Array) -> Tensor | None:
        """Return one affine map for all of an input's movements, since each resampling blurs."""
        matrices = [
            condition.matrix(torch.tensor([[*map(condition.strength, values.tolist())]]))
            for _, condition, values in self._active(severities)
            if condition.matrix
        ]
        return reduce(lambda earlier, later: later @ earlier, matrices) if matrices else None

    def _changed(self, signal: Signal, severities: Array, rng: RandomState) -> Array:
        values = signal.values
        if (matrix := self._matrix(severities)) is not None:
            moved = warp(torch.from_numpy(values).permute(2, 0, 1)[None], matrix)
            values = moved[0].permute(1, 2, 0).numpy()
        for name, condition, severity in self._active(severities):
            if condition.change and values.size:
                try:
                    condition.check_installed()  # A suite may come from another machine.
                except UnsuitedError as error:
                    raise InputError(f"the condition {name} {error}") from None
                rng.seed(self.seed_for(name, signal.checksum))
                strength = condition.strength(float(severity[0]))
                values = signal.changed(values, condition.change, strength, rng)
        return values

    def _change_rows(
        self, rows: Array, severities: Array, repeats: Array, rng: RandomState
    ) -> None:
        """Change a table's rows in place. They are made valid together, which is far faster."""
        signal = Signal(self.form, rows)
        values = signal.values
        checksums = [*map(zlib.crc32, portable(values), repeats.tolist())]
        for name, condition in self._built.items():
            assert condition.change is not None
            own = severities[:, self.spans[name].start].tolist()
            strengths = {severity: condition.strength(severity) for severity in set(own)}
            for row in np.flatnonzero(own).tolist():
                rng.seed(self.seed_for(name, checksums[row]))
                values[row] = condition.change(values[row], strengths[own[row]], rng)
        signal.write(values)

    def seed_for(self, name: str, checksum: int) -> int:
        """Return a condition's random seed for the input whose signal has this checksum."""
        return zlib.crc32(f"{self.random_seed} {name} {checksum}".encode())


def code_array(codes: Tensor) -> Array | None:
    """Return a region's codes as whole numbers, or None if they are empty."""
    return to_numpy(codes).astype(int) if codes.shape[1] else None
