"""The recorder that instrumented code reports to.

A mark is a number that stands for one thing that a run did: a statement, a branch, a path, or one
way to evaluate a predicate. A probe is the added expression that records it. The code holds
`Recorder.probes` as a constant, so it gains no global or local name.

A node is a statement in the control-flow graph. To follow paths, each running call feeds its nodes
to a `TourMatcher`, which says when a wanted path (a *walk*) is complete.
"""

from collections.abc import Callable
from sys import _getframe
from types import CodeType, FrameType, ModuleType
from typing import Any

from .tours import GAP, State, TourMatcher

PLACEHOLDER = "\0probes"
"""The constant that stands for the probes in compiled code."""
UNTESTED = -1
"""The mark of an `and` or `or` whose result cannot be tested without running the user's code."""

Context = tuple[int, tuple[int, ...], tuple[int, ...]]
"""A mark with the features (functions that the user names) that were running, innermost first, and
the call sites from the innermost one on."""
Mark = int | Context

_PLAIN = {bool, int, float, complex, str, bytes, type(None), list, tuple, dict, set, frozenset}
"""The types whose truth can be tested without running any of the user's code."""


class Recorder:
    def __init__(self, plan: dict[str, Any], report: Callable[[Mark], object]) -> None:
        """`plan` comes from `Program.plan`. `report` is called once for each new mark."""
        self.seen: set[Mark] = set()
        self._plan, self._report = plan, report
        self._tours = TourMatcher(plan["walks"])
        self._trails: dict[int, list[State]] = {}
        """The matcher's states before and after the latest node, for each running call's frame."""
        self._codes: dict[int, tuple[CodeType, dict[int, int], int | None]] = {}
        """Each code object with its lines' call sites and, if it is a feature, its entry node."""
        self._flags: list[str] = []
        self.probes = ModuleType("_deepwitness_probes")
        for method in (self.enter, self.visit, self.choose, self.settle, self.throw, self.leave):
            setattr(self.probes, method.__name__, method)
        vars(self.probes).update(ends=self.ends, last=self.last, __getattr__=self._first_time)

    def bind(self, code: CodeType, file: str, name: str) -> CodeType:
        """Return the code of a measured `file`, tied to this recorder and with `name` as its
        path."""
        constants = list(code.co_consts)
        for index, constant in enumerate(constants):
            if isinstance(constant, CodeType):
                constants[index] = self.bind(constant, file, name)
            elif isinstance(constant, str) and constant == PLACEHOLDER:
                constants[index] = self.probes
        bound = code.replace(co_consts=tuple(constants), co_filename=name)
        if self._plan["depth"]:
            feature = self._plan["features"].get((file, code.co_firstlineno, code.co_name))
            self._codes[id(bound)] = bound, self._plan["sites"][file], feature
        return bound

    def reset(self) -> None:
        """Forget all marks, so that the probes record them again."""
        self.seen.clear()
        while self._flags:
            vars(self.probes).pop(self._flags.pop(), None)

    def _mark(self, mark: Mark) -> None:
        if mark not in self.seen:
            self._report(mark)
            self.seen.add(mark)

    def _first_time(self, name: str) -> bool:
        """Record mark 5 when the probe `t5` or `f5` is first read, and return True or False.

        The probe then becomes a plain attribute, so that reading it again costs almost nothing.
        """
        if not name[1:].isdigit():
            raise AttributeError(name)
        self._mark(int(name[1:]))
        self._flags.append(name)
        setattr(self.probes, name, name[0] == "t")
        return name[0] == "t"

    def ends(self, value: object, truth: bool, probe: str) -> tuple[object] | None:
        """Test an operand of `and` or `or`. If it has this truth it is the result, so record the
        probe and return the operand in a tuple."""
        if (not value) is truth:
            return None
        getattr(self.probes, probe)
        return (value,)

    def last(self, value: object, if_true: str, if_false: str) -> tuple[object]:
        """Record the truth of the last operand, unless that would run code that Python does not."""
        if type(value) in _PLAIN or _has_plain_truth(type(value)):
            getattr(self.probes, if_true if value else if_false)
        else:
            self._mark(UNTESTED)
        return (value,)

    def enter(self, node: int) -> None:
        """Start to follow the path of a new call."""
        start = self._tours.start
        frame = _getframe(1)
        self._trails[id(frame)] = [start, start]
        self.visit(node, frame)

    def visit(self, node: int, frame: FrameType | None = None) -> None:
        """Extend the running call's path by a node, and mark the wanted paths that this
        completes."""
        frame = frame or _getframe(1)
        trail = self._trails[id(frame)]
        trail[0] = state = trail[1]
        trail[1] = state = state.after.get(node) or self._tours.step(state, node)
        if not state.done <= self.seen:
            for walk in state.done:
                self._mark(walk)
        if self._codes:
            self.choose(node, frame)

    def settle(self) -> None:
        """Note that the latest node has finished, so that the next exception is not blamed on
        it."""
        trail = self._trails[id(_getframe(1))]
        trail[0] = trail[1]

    def throw(self) -> None:
        """Take back the latest node, which has raised: it has assigned nothing and taken no
        edge."""
        trail = self._trails[id(_getframe(1))]
        trail[:] = [self._tours.step(trail[0], GAP)] * 2

    def leave(self, node: int) -> None:
        """Record the exit node, and stop following the call."""
        frame = _getframe(1)
        self.visit(node, frame)
        del self._trails[id(frame)]

    def choose(self, mark: int, frame: FrameType | None = None) -> None:
        """Record a mark, both alone and with the features that are running."""
        here = frame = frame or _getframe(1)
        features, calls = list[int](), list[int]()
        while frame is not None and len(features) < self._plan["depth"]:
            if known := self._codes.get(id(frame.f_code)):
                _, sites, feature = known
                if not features and frame is not here and frame.f_lineno in sites:
                    calls.append(sites[frame.f_lineno])
                if feature is not None:
                    features.append(feature)
            frame = frame.f_back
        path = tuple[int, ...]()
        for site in reversed(calls) if features else ():
            path = with_call(path, site)
        self._mark(mark)
        self._mark((mark, tuple(features), path))


def with_call(path: tuple[int, ...], site: int) -> tuple[int, ...]:
    """Return a call path extended by one site. Recursion is cut out, so that paths are finite."""
    return path[: path.index(site) + 1] if site in path else (*path, site)


def _has_plain_truth(kind: type) -> bool:
    """Return whether a value of this type can be tested without running the user's code."""
    for base in kind.__mro__:
        if "__bool__" in vars(base) or "__len__" in vars(base):
            return base in _PLAIN or (base.__module__ == "numpy" and "__len__" not in vars(base))
    return True
