"""Keeps a user's reads in range: by proof, or else by a check on sizes, or else by a test of each index as it runs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tilewright.api.symbolic.ragged import RAGGED, is_bound
from tilewright.errors import literally
from tilewright.ir import polynomial, scalar
from tilewright.ir.builder import require
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import FAILURE, ONE, TRUE, ZERO, Expr, Size, index, walk
from tilewright.ir.rewrite import rebuild, substitute

MAX_PROOF_STEPS = 4

Facts = frozenset[Expr]  # indices that are not negative


class _Assumptions(NamedTuple):
    """What holds wherever a subexpression is evaluated."""

    axes: frozenset[Expr]  # of the loops around it
    facts: Facts = frozenset()
    is_certain: bool = True  # it is evaluated in every step of those loops
    bound: Expr | None = None  # a ragged axis's condition, if it is evaluated wherever that is and holds

    def under(self, condition: Expr) -> _Assumptions:
        facts = self.facts.union(_facts(condition))
        return _Assumptions(self.axes, facts, is_certain=False, bound=condition if is_bound(condition) else None)

    def meet(self, other: _Assumptions) -> _Assumptions:
        is_certain = self.axes == other.axes and (self.is_certain or other.is_certain)
        bound = self.bound if self.bound is other.bound else None
        return _Assumptions(self.axes & other.axes, self.facts & other.facts, is_certain, bound)

    def proves(self, i: Expr, size: Size) -> bool:
        facts = self.facts.union(index(axis.extent) - 1 for axis in self.axes if axis.extent is not RAGGED)
        return _follows(i, facts) and _follows(size - 1 - i, facts)


def kept_in_range(body: Expr, axes: Sequence[Expr], reader: str, name_of: Callable[[Any], str]) -> Expr:
    """The body of a compute over `axes`, made safe. `reader` and `name_of` name the compute and tensors in errors."""
    doubts: dict[Expr, list[tuple[int, str]]] = {}  # for each load, the axes to test it on, and the messages
    runs: dict[Expr, list[tuple[Expr, int, str]]] = {}  # the same, by the bound of the ragged axis that they walk along
    for load, axis, place in _unproven(body, axes):
        i, size = load.args[axis], load.value.shape[axis]
        fault = f"out of range on axis {axis} of {name_of(load.value)}"
        if place.is_certain and (ends := _ends(i)) is not None:
            plain_axes = sorted((v for v in place.axes if v.extent is not RAGGED), key=lambda v: v.name)
            is_idle = scalar.any_of(scalar.eq(v.extent, 0) for v in plain_axes)
            message = literally(f"a read is {fault}")
            holds = is_idle | ((ends[0] >= 0) & (ends[1] < size))
            require(holds, message + ": the index runs from {} to {}, and the size is {}", *ends, size)
        elif place.bound is not None and _walks_along(i, place.bound):
            runs.setdefault(place.bound, []).append((load, axis, f"{reader} reads {fault}"))
        else:
            doubts.setdefault(load, []).append((axis, f"{reader} reads {fault}"))

    def tested(old: Expr, new: Expr) -> Expr:
        if old in runs:
            k, count = new.args
            tests: dict[Expr, str] = {}
            for load, axis, message in runs[old]:
                is_inside = _is_run_inside(_mapped(load.args[axis], tested), k, count, load.value.shape[axis])
                tests.setdefault(is_inside, message)
            for is_inside, message in reversed(tests.items()):
                count = scalar.where(is_inside, count, scalar.fail(message, INDEX))
            return scalar.binary("lt", k, scalar.where(new.args[1] > 0, count, 0))
        load = new
        for axis, message in doubts.get(old, ()):
            inside = scalar.within(load.args[axis], load.value.shape[axis])
            new = scalar.where(inside, new, scalar.fail(message, new.dtype))
        return new

    return _mapped(body, tested) if doubts or runs else body


def _walks_along(i: Expr, bound: Expr) -> bool:
    """Whether an index takes a fixed step along a ragged axis, from a start that varies no more than the count does."""
    k, count = bound.args
    step = polynomial.coefficient_of(i, k)
    axes = {v for v in i.variables if v.op == "var"}
    return step is not None and step.is_const and step is not ZERO and axes <= {k, *count.variables}


def _is_run_inside(i: Expr, k: Expr, count: Expr, size: Size) -> Expr:
    """Tests both ends of a run at once, so that its steps need no test, and a run far too long never starts."""
    ends = (substitute(i, {k: step}) for step in (0, count - 1))
    may_overflow = polynomial.coefficient_of(i, k) is not ONE  # in working out the last index
    return scalar.all_of([count <= size if may_overflow else TRUE, *(scalar.within(end, size) for end in ends)])


def only_if(condition: Expr, branch: Expr) -> Expr:
    """A branch of a `where`. Reductions are evaluated everywhere, so those at risk take the condition inside."""

    def confined(old: Expr, new: Expr) -> Expr:
        if old.op != "reduce" or not (FAILURE in old.sources or any(_unproven(old, ()))):
            return new
        return rebuild(new, [scalar.where(condition, new.args[0], new.value[0].identity(new.dtype))])

    return _mapped(branch, confined)


def _mapped(root: Expr, change: Callable[[Expr, Expr], Expr]) -> Expr:
    """Rebuilds from the leaves up. `change` gets each subexpression as it was, and with its new operands."""
    done: dict[Expr, Expr] = {}
    for e in walk(root):
        args = tuple(done[arg] for arg in e.args)
        done[e] = change(e, e if args == e.args else rebuild(e, args))
    return done[root]


def _unproven(body: Expr, axes: Iterable[Expr]) -> Iterator[tuple[Expr, int, _Assumptions]]:
    """Each load, with each of its axes on which it may be out of range."""
    places = {body: _Assumptions(frozenset(axes))}
    for e in reversed(list(walk(body))):
        place = places[e]
        inner = [place] * len(e.args)
        if e.op == "select":
            inner[1:] = place.under(e.args[0]), place.under(~e.args[0])
        elif e.op == "reduce":
            inner = [_Assumptions((place.axes & e.variables).union(e.value[1]))]
        elif e.op == "load":
            yield from ((e, n, place) for n, size in enumerate(e.value.shape) if not place.proves(e.args[n], size))
        for arg, found in zip(e.args, inner, strict=True):
            places[arg] = places[arg].meet(found) if arg in places else found


def _facts(condition: Expr) -> Iterator[Expr]:
    holds = condition.op != "not"
    e = condition if holds else condition.args[0]
    if e.op == ("and" if holds else "or"):
        for part in e.args:
            yield from _facts(part if holds else ~part)
    elif e.op in ("lt", "eq") and e.args[0].dtype is INDEX:
        gap = e.args[1] - e.args[0]
        if e.op == "lt":
            yield gap - 1 if holds else -gap
        elif holds:
            yield from (gap, -gap)
        else:
            yield from (side - 1 for side in (gap, -gap) if polynomial.at_most(ZERO, side))


def _follows(goal: Expr, facts: Facts, steps: int = MAX_PROOF_STEPS) -> bool:
    """Whether `goal` is not negative. Each step cancels a term against a fact, or opens a term up."""
    if polynomial.at_most(ZERO, goal):
        return True
    if not steps or goal.hi < 0:
        return False
    terms = {term: scale for term, scale in polynomial.terms(goal).items() if term is not ONE}
    for fact in facts:
        for term, scale in polynomial.terms(fact).items():
            if scale * terms.get(term, 0) > 0:
                rest = (goal + 1) * abs(scale) - 1 - fact * abs(terms[term])
                if _follows(rest, facts - {fact}, steps - 1):
                    return True
    for term, scale in terms.items():
        rest = goal - term * scale
        if term.op == "floordiv" and abs(scale) == 1:
            x, d = term.args
            return _follows(rest * d + (x if scale > 0 else d - 1 - x), facts, steps - 1)
        if term.op == "select":
            cases = zip((term.args[0], ~term.args[0]), term.args[1:], strict=True)
            return all(_follows(rest + value * scale, facts.union(_facts(c)), steps - 1) for c, value in cases)
        if term.op in ("min", "max"):
            proofs = (_follows(rest + arg * scale, facts, steps - 1) for arg in term.args)
            return any(proofs) if (term.op == "max") == (scale > 0) else all(proofs)
    return False


def _ends(i: Expr) -> tuple[Expr, Expr] | None:
    """The least and the greatest value of an index, if it is linear in the axes, and so takes them both."""
    if i.sources or any(e.op == "reduce" for e in walk(i)):
        return None
    least: dict[Expr, Size] = {}
    most: dict[Expr, Size] = {}
    for axis in (v for v in i.variables if v.op == "var"):
        step = polynomial.coefficient_of(i, axis)
        if step is None or step.lo < 0 < step.hi or any(v.op == "var" for v in step.variables):
            return None
        least[axis], most[axis] = (0, axis.extent - 1) if step.lo >= 0 else (axis.extent - 1, 0)
    return substitute(i, least), substitute(i, most)
