"""Reading the inputs of a suite's cases, which stay in the file until they are asked for.

A *case* is a stored seed or test, and its *context* those inputs of the model that no search
varies. A suite of large data holds only a digest of most seeds. Those are *absent* until their data
is supplied.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from sqlite3 import Connection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, NamedArrays, to_numpy
from deepwitness.core.batch import Batch
from deepwitness.core.errors import InputError
from deepwitness.core.lazy_inputs import on_demand
from deepwitness.core.progress import tracked
from deepwitness.suite import tables
from deepwitness.suite.codec import decode_input, decode_named, digest_of
from deepwitness.suite.database import reading
from deepwitness.suite.records import Case
from deepwitness.suite.remembering import remembered


class CaseInputs:
    """The part of `Suite` that reads inputs. `Suite` opens the file, and sets these attributes."""

    file: Path
    format: int
    data: dict[str, Any]
    cases: dict[int, Case]
    context_names: list[str]
    """The model's inputs that no search varies."""
    _connection: Connection

    @property
    @remembered
    def seeds(self) -> list[Case]:
        return [case for case in self.cases.values() if case.seed == case.id]

    def row(self, case: Case) -> int:
        """Return the position of a case's seed among the run's inputs."""
        return self.cases[case.seed].data_row or 0

    def inputs(self, ids: Iterable[int]) -> Array:
        """Return the inputs of these cases as float32, with shape (cases, *input shape)."""
        with reading(self.file):
            arrays = [self._input(id_) for id_ in ids]
            return np.array(arrays, dtype=np.float32).reshape(len(arrays), *self.data["shape"])

    def encoded(self, id_: int) -> tuple[str, bytes]:
        """Return the name of a case's encoding, and its bytes."""
        query = "SELECT encoding, input FROM cases WHERE id = ?"
        encoding, content = self._connection.execute(query, (id_,)).fetchone()
        return encoding, content

    def digest(self, id_: int) -> bytes:
        """Return the SHA-256 of a case's input, which may be absent."""
        return self.encoded(id_)[1] if id_ in self.referred else digest_of(self.inputs([id_]))

    def supply(self, data: Tensor, is_checked: bool = False) -> None:
        """Take each absent seed from the data, in whichever row its digest is found.

        If it `is_checked` already that each seed is in its own row, the data is not read.
        """
        if is_checked:
            self._supplied |= {id_: (data, self.row(self.cases[id_])) for id_ in self.absent}
            self.absent.clear()
        wanted = defaultdict(list)
        for id_ in self.absent:
            wanted[self.digest(id_)].append(id_)
        for row in tracked(range(len(data)), "finding", "seeds"):
            if not wanted:
                break
            ids = wanted.pop(digest_of(to_numpy(data[row])), [])
            self._supplied |= dict.fromkeys(ids, (data, row))
            self.absent.difference_update(ids)

    def context(self, ids: Sequence[int]) -> NamedArrays:
        """Return the model's other inputs for these cases, which are those of their seeds."""
        if not (names := self.context_names) or not ids:
            return {}
        with reading(self.file):
            rows = [self._named_arrays("contexts", self.cases[id_].seed) for id_ in ids]
            return {name: np.stack([row[name] for row in rows]) for name in names}

    def outputs(self, ids: Iterable[int]) -> list[NamedArrays]:
        """Return for each of these cases the original model's outputs that are stored, if any."""
        with reading(self.file):
            return [self._named_arrays("outputs", id_) for id_ in ids]

    def batch(self, ids: Sequence[int]) -> Batch:
        """Return these cases' inputs together with their context, ready for a model."""
        context = {name: torch.from_numpy(values) for name, values in self.context(ids).items()}
        return Batch(torch.from_numpy(self.inputs(ids)), context)

    def lazy_batch(self, ids: Sequence[int]) -> Batch:
        """Return the same, but if the inputs are large, read each only when it is indexed."""
        id_array, shape = np.array(ids, dtype=np.int64), (len(ids), *self.data["shape"])
        inputs = on_demand(
            lambda rows: torch.from_numpy(self.inputs(id_array[rows].tolist())), shape
        )
        return Batch(inputs, {n: torch.from_numpy(array) for n, array in self.context(ids).items()})

    def batches(self, size: int) -> Iterator[tuple[list[Case], Batch]]:
        """Yield every case in order, in batches with their inputs and context."""
        cases = list(self.cases.values())
        for start in tracked(range(0, len(cases), size), "running the suite", "cases"):
            in_batch = cases[start : start + size]
            yield in_batch, self.batch([case.id for case in in_batch])

    def seed_fingerprint(self) -> str:
        """Return the SHA-256 of the seeds' inputs, in order, as little-endian float32.

        Each is followed by its context, in little-endian form and in the order of the names. If the
        suite refers to seeds, each input's own SHA-256 stands for it.
        """
        digest = hashlib.sha256()
        for seed in self.seeds:
            if self.referred:
                digest.update(self.digest(seed.id))
            else:
                digest.update(self.inputs([seed.id]).astype("<f4").tobytes())
            for _, values in sorted(self.context([seed.id]).items()):
                digest.update(values.astype(values.dtype.newbyteorder("<")).tobytes())
        return digest.hexdigest()

    def _read_references(self) -> None:
        connection = self._connection
        self.referred = tables.referred_seeds(connection) if self.format > 4 else frozenset()
        """The seeds of which the file holds only a digest."""
        self.absent = set(self.referred)
        self._supplied: dict[int, tuple[Tensor, int]] = {}

    def _check_inputs(self) -> None:
        """Decode each case once, so that a damaged one is found even where it is not used."""
        for id_, case in self.cases.items():
            self.inputs({id_} - self.referred)
            self.outputs([id_])
            if case.seed == id_ and self.context_names:
                self.context([next(iter(self.cases)), id_])  # Any two must be alike in shape.

    def _input(self, id_: int) -> Array:
        if id_ in self._supplied:
            data, row = self._supplied[id_]
            return to_numpy(data[row]).ravel()
        if id_ in self.referred:
            raise InputError(
                f"{self.file} does not hold the input of case {id_}, but only refers to its row of "
                f"{self.data['name']}.\nPass that to `replay` as --data, or repeat the run with "
                "--store-seeds."
            )
        return decode_input(*self.encoded(id_))

    def _named_arrays(self, table: str, id_: int) -> NamedArrays:
        query = f"SELECT layout, content FROM {table} WHERE id = ?"
        row = self._connection.execute(query, (id_,)).fetchone() if self.format > 2 else None
        return decode_named(*row) if row else {}
