"""Draw any number of units: in batches that fit, and so that one that breaks fails alone."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from featviz.accelerate import machine
from featviz.accelerate.fast_copy import allowed_paths, fastest_copy
from featviz.accelerate.graphs import Graphs
from featviz.errors import FeatvizError, brief, culprit_of, log, out_of_memory
from featviz.network.devices.choice import has_graphs
from featviz.objectives import Unit
from featviz.objectives.terms import Channel, Neuron
from featviz.optimize.loop import optimize
from featviz.optimize.outcome import Outcome
from featviz.optimize.plan import Plan, make_plan
from featviz.optimize.request import Group, Request
from featviz.optimize.small_stages import with_small_stages
from featviz.optimize.tied_to_places import tied_to_places
from featviz.optimize.verdict import failure, judge
from featviz.progress import Advance
from featviz.result import Result

_ENOUGH = 0.7  # of the rise without warps
_WITHOUT_WARPS = "method=pyramid, with no warps of your own, draws such a unit without them"

Replacements = Iterator[tuple[int, Result]]  # rows of a batch, each with a better result


def draw(request: Request, groups: Iterable[Group], advance: Advance) -> Iterator[Result]:
    """A result for each unit, in order. `advance` is told the progress, in units."""
    for _, alike in itertools.groupby(groups, lambda group: group[0].form):
        waiting = [next(alike)]
        try:
            batches = Batches(request, waiting[0][0])
            size, together = batches.size, waiting[0][0].together
            while True:
                fits = max(size // together, 1)
                waiting += itertools.islice(alike, max(fits - len(waiting), 0))  # noqa: B031
                if not waiting:
                    break
                units = [unit for group in waiting[:fits] for unit in group]
                results = batches.attempt(units, advance)
                if results is None:
                    size = len(units) // 2
                    log.info(f"out of memory: going on with batches of {max(size, together)}")
                else:
                    del waiting[:fits]
                    yield from results
        except Exception as error:
            if not out_of_memory(error):
                raise
            raise FeatvizError(
                f"out of memory, even for one picture of the size {list(request.space)}.",
                "Choose a smaller size, an earlier layer, or fewer method.views.",
            ) from error


class Batches:
    """Draws units of one form, on the fastest copy of the model that agrees with it."""

    def __init__(self, request: Request, first: Unit, precision: str | None = None) -> None:
        plan = make_plan(request, first)
        narrow = isinstance(first.only, Channel) and first.together == 1
        narrow = narrow and not plan.has_rivals and not plan.held
        if plan.is_stimulus and request.net.precision == "auto":
            precision = "fp32"  # a faint stimulus would be lost in the rounding of mid-gray
        self.fast = fastest_copy(
            request.net,
            plan.responses,
            channels_only=narrow,
            precision=precision,
            plain_strides=plan.recipe.no_grid,
        )
        self.request, self.plan = request, with_small_stages(replace(plan, net=self.fast.net))
        replays = allowed_paths() == "graphs" and has_graphs(self.plan.device)
        self.graphs = Graphs(request.net) if replays else None
        self._feeding: Batches | None = None
        self._in_float32: Batches | None = None

    @property
    def size(self) -> int:
        request, plan = self.request, self.plan
        if request.batch_size != "auto" and plan.layers[-1].batched:
            return int(request.batch_size)
        space = max(plan.view_space(request.space), request.space, key=math.prod)
        return machine.batch_size(plan.net, plan.layers[-1], space, plan.recipe.views)

    def attempt(self, units: Group, advance: Advance) -> list[Result] | None:
        """The results, or None if a smaller batch is needed."""
        done, together = 0.0, units[0].together

        def count(share: float) -> None:
            nonlocal done
            done += share * len(units)
            advance(share * len(units))

        try:
            self.fast.choose([unit.channel or 0 for unit in units])
            results = self._draw(self.plan, units, count)
            for second_try in (self._widened, self._unwarped, self._retried, self._fed):
                for row, better in second_try(units, results):
                    results[row] = better
        except Exception as error:
            advance(-done)
            if out_of_memory(error) and len(units) > together:
                return None
            if out_of_memory(error) or isinstance(error, FeatvizError) or not culprit_of(error):
                raise
            share = done / len(units)
            reason = f"{culprit_of(error)} raised {brief(error)}, {share:.0%} of the way"
        else:
            advance(len(units) - done)
            return results
        if len(units) == together:
            advance(together)
            return [failure(self.plan, unit, reason, self.fast.precision) for unit in units]
        # One unit may have broken the whole batch; alone, the others finish.
        alone = (units[start : start + together] for start in range(0, len(units), together))
        return [result for group in alone for result in self.attempt(group, advance) or []]

    def _draw(self, plan: Plan, units: Group, advance: Advance = lambda _: None) -> list[Result]:
        return self._judged(plan, units, optimize(plan, units, advance, self.graphs))

    def _judged(self, plan: Plan, units: Group, outcome: Outcome) -> list[Result]:
        results = judge(plan, units, outcome, self.fast.precision)
        paths = list(self.fast.paths)
        if self.graphs and self.graphs.used:
            paths.append("graphs")
        return [replace(result, fast_paths=paths) for result in results]

    def _plan_for(self, case: str) -> Plan:
        request = self.request
        recipe = request.method.choose_recipe(*self.plan.cases, case)
        stages = recipe.schedule(request.space, request.steps)
        return replace(self.plan, recipe=recipe, stages=stages)

    def _widened(self, units: Group, results: list[Result]) -> Replacements:
        """What failed in float16 may only have overflowed, so it is drawn again in float32."""
        failed = {units[row].family for row, x in enumerate(results) if x.status == "failed"}
        if not failed or self.fast.precision != "fp16":
            return
        rows = [row for row, unit in enumerate(units) if unit.family in failed]
        own = [units[row] for row in rows]
        wide = self._in_float32 = self._in_float32 or Batches(self.request, own[0], "fp32")
        wide.fast.choose([unit.channel or 0 for unit in own])
        yield from zip(rows, wide._draw(wide.plan, own), strict=True)

    def _unwarped(self, units: Group, results: list[Result]) -> Replacements:
        """A unit that is tied to places in its input is drawn without warps too.

        If the first picture falls far short of that one, it gives way. Where the method or the
        user insists on warps, it stays, and says so.
        """
        plan, request = self.plan, self.request
        if not (plan.steps and plan.recipe.moves) or units[0].photo or units[0].series or plan.held:
            return
        tied = tied_to_places(plan, units)
        rows = [row for row, x in enumerate(results) if tied[row] and x.status != "failed"]
        if not rows:
            return
        plain = self._plan_for("fixed")
        if insists := plain.recipe.moves:
            plain = replace(plan, recipe=plan.recipe.unmoved())
        for row, new in zip(rows, self._draw(plain, [units[x] for x in rows]), strict=True):
            old, start = results[row], new.baseline or 0
            if new.status != "ok":
                continue
            share = max(((old.activation or 0) - start) / ((new.activation or 0) - start), 0)
            if share < _ENOUGH and not insists:
                said = f"it is drawn without warps, which left it {share:.0%} of this rise"
                yield row, replace(new, reason=said)
            elif share < _ENOUGH and old.status == "ok":
                said = f"the warps leave it {share:.0%} of its rise. {_WITHOUT_WARPS}"
                yield row, replace(old, reason=said)
                request.net.say(f"the warps weaken some of these units. {_WITHOUT_WARPS}.")

    def _retried(self, units: Group, results: list[Result]) -> Replacements:
        """A unit that moved but didn't rise gets the method's gentler settings before it is dead.

        Bold steps and warps can defeat a network that isn't smooth, or isn't shift-invariant.
        """
        moved = [len({r.baseline, r.activation, *r.curve}) > 1 for r in results]
        rows = [row for row, r in enumerate(results) if r.status == "dead" and moved[row]]
        if not rows or "retry" not in self.request.method.when or units[0].together > 1:
            return
        second = self._draw(self._plan_for("retry"), [units[row] for row in rows])
        yield from ((row, new) for row, new in zip(rows, second, strict=True) if new.status == "ok")

    def _fed(self, units: Group, results: list[Result]) -> Replacements:
        """A channel that stays silent, or under zero, is drawn again by what goes into its gate.

        That is the same channel of the last weighted layer before it, so it works for a gate of
        any kind. The picture is kept if the unit itself then fires, or at last rises.
        """
        plan = self.plan
        rows = [
            row
            for row, (unit, result) in enumerate(zip(units, results, strict=True))
            if unit.channel is not None and unit.together == 1 and result.activation is not None
            if result.status == "dead" or (result.status == "ok" and result.activation <= 0)
        ]
        wanted = rows and plan.steps and not plan.recipe.minimize
        feeder = self.request.net.names.feeder(plan.target) if wanted else None
        if feeder is None or feeder.layout is None:
            return
        own = [units[row] for row in rows]
        inputs = [_moved(unit, feeder.name) for unit in own]
        feeding = self._feeding = self._feeding or Batches(self.request, inputs[0])
        feeding.fast.choose([unit.channel or 0 for unit in own])
        second = self._judged(plan, own, optimize(feeding.plan, inputs, lambda _: None))
        for row, new in zip(rows, second, strict=True):
            if new.status == "ok" and (results[row].status == "dead" or (new.activation or 0) > 0):
                yield row, new


def _moved(unit: Unit, layer: str) -> Unit:
    """The same channel in another layer, whose positions may be others."""
    term = replace(unit.terms[0], layer=layer)
    if isinstance(term, Neuron):
        term = replace(term, at=None)
    return replace(unit, parts=((1.0, (term,)),))
