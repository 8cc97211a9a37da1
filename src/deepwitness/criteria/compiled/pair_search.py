"""Finding the pairs of the MC/DC criteria without comparing every two tests.

A *decision* is a neuron, and its *conditions* are the neurons that it is computed from. A *group*
is up to 64 decisions with the same conditions, and a *position* is an index into either list.

The distinct sign patterns of a group's conditions are the leaves of a tree, in which each *fork*
tests one condition. A pattern that differs from a new one in a single condition must part from it
at a fork on its path, so only those few flips are looked up, by hash.

Each pattern lists its *members*, which are tests that have it. A test joins only if, for some pair,
no member is as extreme. That keeps the lists short however many tests share a pattern.
"""

from typing import Any, NamedTuple

import numba
import numpy as np

from deepwitness.core.arrays import Array

GROUP_SIZE = 64
"""A group's decisions are the bits of one 64-bit word."""
EMPTY = np.iinfo(np.int32).min
TESTS, FORKS, PATTERNS, MEMBERS = range(4)
"""The indices into a history's `used`, which counts the entries of each kind."""
_ONE = np.uint64(1)

_compiled = numba.njit(cache=True, nogil=True)


class Groups(NamedTuple):
    """Lists the neurons of all groups, as columns of a batch. Group `g` begins at `*_starts[g]`."""

    condition_starts: Array
    conditions: Array
    decision_starts: Array
    decisions: Array
    first_ids: Array
    """The id of each decision's first requirement."""
    keys: Array
    """A pattern's hash is its group's salt, XOR the key at each active condition's position."""
    salts: Array


class History(NamedTuple):
    """Holds the earlier tests, and the trees and the hash table of their patterns."""

    used: Array
    """The numbers of tests, forks, patterns and members so far."""
    signs: Array
    """A row of bits for each test."""
    roots: Array
    """Each group's root node. A node is the index of a fork, or `~pattern` for a leaf."""
    forks: Array
    """Each fork's condition, and the nodes that follow if that is inactive and if it is active."""
    hashes: Array
    heads: Array
    """Each pattern's latest member."""
    members: Array
    """Each member's test, and the member before it or -1."""
    table: Array
    """The patterns by their hash, with open addressing."""


@_compiled
def search(
    batch: Array,
    groups: Groups,
    history: History,
    values: Array,
    by_value: tuple[bool, bool],
    change: Array,
    covered: Array,
    commit: bool,
) -> tuple[Array, Array]:
    """Return the (row, requirement, earlier test) of each new pair, and which rows are remembered.

    `batch` holds the new tests' pre-activations, and `values` those of the earlier ones. `by_value`
    says whether the condition, and whether the decision, must change its value and not its sign.
    Without `commit`, no row is remembered and `covered` stays as it was.
    """
    pairs = [(0, 0, 0) for _ in range(0)]  # Numba infers an empty list's type from this.
    remembered = np.zeros(len(batch), np.bool_)
    path = np.empty(len(groups.keys) + 1, np.int64)
    dominated = np.empty((len(groups.keys), 4), np.uint64)
    for row in range(len(batch)):
        test, current, row_start = history.used[TESTS], batch[row], len(pairs)
        _write_signs(history.signs[test], current)
        if len(values):
            values[test] = current
        for group in range(len(groups.salts)):
            conditions = groups.conditions[
                groups.condition_starts[group] : groups.condition_starts[group + 1]
            ]
            span = slice(groups.decision_starts[group], groups.decision_starts[group + 1])
            decisions, first_ids = groups.decisions[span], groups.first_ids[span]
            state = (current, conditions, decisions, history.signs, values, by_value, change)
            depth, fork, leaf, differs = _descend(history, group, conditions, current, path)
            pattern = leaf if leaf >= 0 and differs < 0 else -1
            if pattern >= 0 and _adds_nothing(state, history, pattern, dominated):
                continue
            digest = groups.salts[group]
            for position in range(len(conditions)):
                digest ^= groups.keys[position] * np.uint64(current[conditions[position]] > 0)
            if by_value[0] and pattern >= 0:
                _record_pairs(
                    state,
                    history.members,
                    history.heads[pattern],
                    -1,
                    first_ids,
                    covered,
                    row,
                    pairs,
                )
            for position in path[: 0 if by_value[0] else depth]:
                other = _look_up(history, digest ^ groups.keys[position])
                if other >= 0:
                    _record_pairs(
                        state,
                        history.members,
                        history.heads[other],
                        position,
                        first_ids,
                        covered,
                        row,
                        pairs,
                    )
            if commit:
                remembered[row] = True
                if pattern < 0:
                    active = differs >= 0 and current[conditions[differs]] > 0
                    side = fork >= 0 and current[conditions[history.forks[fork, 0]]] > 0
                    pattern = _add_pattern(
                        history, group, digest, fork, side, leaf, differs, active
                    )
                member = _allocate(history, MEMBERS)
                history.members[member, 0], history.members[member, 1] = (
                    test,
                    history.heads[pattern],
                )
                history.heads[pattern] = member
        if not commit:  # The marks have only kept this row from finding a pair twice.
            for _, id_, _ in pairs[row_start:]:
                covered[id_ >> 3] &= ~np.uint8(1 << (id_ & 7))
        history.used[TESTS] += remembered[row]
    result = np.empty((len(pairs), 3), np.int64)
    for index, triple in enumerate(pairs):
        result[index, 0], result[index, 1], result[index, 2] = triple
    return result, remembered


@_compiled
def hash_table(hashes: Array, size: int) -> Array:
    """Return a table of the patterns with these hashes. Its `size` must be a power of two."""
    table = np.full(size, -1, np.int32)
    for pattern in range(len(hashes)):
        _insert(table, hashes[pattern], pattern)
    return table


@_compiled
def _descend(
    history: History, group: int, conditions: Array, current: Array, path: Array
) -> tuple[int, int, int, int]:
    """Follow a test down its group's tree, and fill `path` with the positions worth flipping.

    Returns their number, the last fork, the leaf, and a position at which the leaf differs from the
    test. Each of the last three is -1 if there is none.
    """
    node, fork, depth = history.roots[group], -1, 0
    if node == EMPTY:
        return 0, -1, -1, -1
    while node >= 0:
        path[depth], fork, depth = history.forks[node, 0], node, depth + 1
        node = history.forks[node, 1 + (current[conditions[path[depth - 1]]] > 0)]
    path[depth] = _next_difference(
        history.signs[history.members[history.heads[~node], 0]], conditions, current, -1
    )
    return depth + (path[depth] >= 0), fork, ~node, path[depth]


@_compiled
def _record_pairs(
    state: Any,
    members: Array,
    member: int,
    flipped: int,
    first_ids: Array,
    covered: Array,
    row: int,
    pairs: Any,
) -> None:
    """Record the new pairs of the current test with `member` and the members before it.

    `flipped` is the position of the condition that changes its sign, or -1 for a change of value.
    """
    current, conditions, decisions, signs, values, by_value, change = state
    while member >= 0:
        test, member = members[member, 0], members[member, 1]
        changed = np.uint64(0)
        for position in range(len(decisions)):
            neuron = decisions[position]
            same_sign = _bit(signs[test], neuron) == (current[neuron] > 0)
            if (
                (same_sign and _changes_value(current[neuron], values[test, neuron], change))
                if by_value[1]
                else not same_sign
            ):
                changed |= _ONE << np.uint64(position)
        # Hashes could agree by chance, so the signs are compared too.
        if not changed or (
            flipped >= 0 and not _is_flip(signs[test], conditions, current, flipped)
        ):
            continue
        for position in range(max(flipped, 0), len(conditions) if flipped < 0 else flipped + 1):
            if flipped >= 0 or _changes_value(
                current[conditions[position]], values[test, conditions[position]], change
            ):
                for decision in range(len(decisions)):
                    id_ = first_ids[decision] + position
                    if changed >> np.uint64(decision) & _ONE and not _bit(covered, id_):
                        covered[id_ >> 3] |= np.uint8(1 << (id_ & 7))
                        pairs.append((row, id_, np.int64(test)))


@_compiled
def _adds_nothing(state: Any, history: History, pattern: int, dominated: Array) -> bool:
    """Return whether a pattern's members can form every pair that the current test could.

    For each condition and decision, that takes members with the decision's sign that are as extreme
    in all four corners: a larger or smaller condition, with a larger or smaller decision.
    """
    current, conditions, decisions, signs, values, by_value, _ = state
    dominated = dominated[: len(conditions) if by_value[0] else 1]
    dominated[:] = 0
    all_decisions = ~np.uint64(0) >> np.uint64(GROUP_SIZE - len(decisions))
    members, first = history.members, history.heads[pattern]
    member = first
    while member >= 0:
        test, last, member = members[member, 0], member, members[member, 1]
        larger, smaller = np.uint64(0), np.uint64(0)
        for position in range(len(decisions)):
            neuron = decisions[position]
            same_sign = _bit(signs[test], neuron) == (current[neuron] > 0)
            excess = abs(values[test, neuron]) - abs(current[neuron]) if by_value[1] else 0.0
            larger |= np.uint64(same_sign and excess >= 0) << np.uint64(position)
            smaller |= np.uint64(same_sign and excess <= 0) << np.uint64(position)
        complete = all_decisions
        for position in range(len(dominated)):
            neuron = conditions[position] if by_value[0] else 0
            excess = abs(values[test, neuron]) - abs(current[neuron]) if by_value[0] else 0.0
            for corner in range(4):
                if excess >= 0 if corner < 2 else excess <= 0:
                    dominated[position, corner] |= larger if corner % 2 else smaller
                complete &= dominated[position, corner]
        if complete == all_decisions:
            # Moving this member to the front pays, since blank backgrounds repeat.
            members[first, 0], members[last, 0] = test, members[first, 0]
            return True
    return False


@_compiled
def _add_pattern(
    history: History,
    group: int,
    digest: int,
    fork: int,
    side: bool,
    leaf: int,
    differs: int,
    active: bool,
) -> int:
    """Add a leaf on one side of `fork`. A new fork separates it from any `leaf` that is there."""
    pattern = _allocate(history, PATTERNS)
    history.hashes[pattern], history.heads[pattern] = digest, -1
    _insert(history.table, digest, pattern)
    node = ~pattern
    if leaf >= 0:
        node = _allocate(history, FORKS)
        history.forks[node, 0] = differs
        history.forks[node, 1 + active], history.forks[node, 2 - active] = ~pattern, ~leaf
    if fork < 0:
        history.roots[group] = node
    else:
        history.forks[fork, 1 + side] = node
    return pattern


@_compiled
def _allocate(history: History, kind: int) -> int:
    history.used[kind] += 1
    return int(history.used[kind] - 1)


@_compiled
def _insert(table: Array, digest: int, pattern: int) -> None:
    slot = np.int64(digest & np.uint64(len(table) - 1))
    while table[slot] >= 0:
        slot = (slot + 1) & (len(table) - 1)
    table[slot] = pattern


@_compiled
def _look_up(history: History, digest: int) -> int:
    table = history.table
    slot = np.int64(digest & np.uint64(len(table) - 1))
    while table[slot] >= 0 and history.hashes[table[slot]] != digest:
        slot = (slot + 1) & (len(table) - 1)
    return int(table[slot])


@_compiled
def _next_difference(signs: Array, conditions: Array, current: Array, after: int) -> int:
    """Return the first position beyond `after` at which a condition's sign differs, or -1."""
    for position in range(after + 1, len(conditions)):
        if _bit(signs, conditions[position]) != (current[conditions[position]] > 0):
            return position
    return -1


@_compiled
def _is_flip(signs: Array, conditions: Array, current: Array, position: int) -> bool:
    """Return whether the signs differ at this position and at no other."""
    only = _next_difference(signs, conditions, current, -1) == position
    return only and _next_difference(signs, conditions, current, position) < 0


@_compiled
def _changes_value(first: float, second: float, change: Array) -> bool:
    """Return whether two magnitudes differ enough. `change` is the least ratio, gap and size."""
    small, large = min(abs(first), abs(second)), max(abs(first), abs(second))
    return bool(large >= change[0] * small and large >= small + change[1] and large > change[2])


@numba.njit(cache=True, inline="always")
def _bit(bits: Array, index: int) -> bool:
    return bool(bits[index >> 3] >> (index & 7) & 1)


@_compiled
def _write_signs(bits: Array, current: Array) -> None:
    bits[:] = 0
    for index in range(len(current)):
        bits[index >> 3] |= np.uint8(current[index] > 0) << (index & 7)
