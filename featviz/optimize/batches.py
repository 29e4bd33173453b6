"""Draw any number of units: in batches that fit, and so that one that breaks fails alone."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from featviz.accelerate import machine
from featviz.accelerate.graphs import Graphs
from featviz.accelerate.tuning import allowed_paths, tune
from featviz.errors import FeatvizError, brief, culprit_of, log, out_of_memory
from featviz.network.backward.soft_gradient import Anatomy
from featviz.network.devices.choice import has_graphs
from featviz.objectives import Unit
from featviz.objectives.priors import Natural
from featviz.objectives.terms import Channel, Neuron, Term
from featviz.optimize.loop import Outcome, optimize
from featviz.optimize.plan import Plan, make_plan
from featviz.optimize.request import Group, Request
from featviz.optimize.verdict import failure, judge
from featviz.progress import Advance
from featviz.result import Result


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

    def __init__(self, request: Request, first: Unit) -> None:
        plan = make_plan(request, first)
        narrow = isinstance(first.only, Channel) and first.together == 1
        self.tuned = tune(request.net, plan.responses, channels_only=narrow)
        if not plan.recipe.true_gradient:
            plan = replace(plan, anatomy=Anatomy.of(request.net, plan.layers))
        self.request, self.plan = request, replace(plan, net=self.tuned.net)
        replays = allowed_paths() == "graphs" and has_graphs(self.plan.device)
        self.graphs = Graphs(request.net) if replays else None
        self._feeding: Batches | None = None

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
            self.tuned.choose([unit.channel or 0 for unit in units])
            results = self._fed(units, self._retried(units, self._draw(self.plan, units, count)))
        except Exception as error:
            advance(-done)
            if out_of_memory(error) and len(units) > together:
                return None
            if out_of_memory(error) or isinstance(error, FeatvizError) or not culprit_of(error):
                raise
            reason = (
                f"{culprit_of(error)} raised {brief(error)}, {done / len(units):.0%} of the way"
            )
        else:
            advance(len(units) - done)
            return results
        if len(units) == together:
            advance(together)
            return [failure(self.plan, unit, reason, self.tuned.precision) for unit in units]
        # One unit may have broken the whole batch; alone, the others finish.
        alone = (units[start : start + together] for start in range(0, len(units), together))
        return [result for group in alone for result in self.attempt(group, advance) or []]

    def _draw(self, plan: Plan, units: Group, advance: Advance) -> list[Result]:
        return self._judged(plan, units, optimize(plan, units, advance, self.graphs))

    def _judged(self, plan: Plan, units: Group, outcome: Outcome) -> list[Result]:
        results = judge(self.request.net, plan, units, outcome, self.tuned.precision)
        paths = [*self.tuned.paths, *(["graphs"] if self.graphs and self.graphs.used else [])]
        return [replace(result, fast_paths=paths) for result in results]

    def _retried(self, units: Group, results: list[Result]) -> list[Result]:
        """A unit that moved but didn't rise gets the method's gentler settings before it is dead.

        Bold steps and warps can defeat a network that isn't smooth, or isn't shift-invariant.
        """
        request = self.request
        moved = [len({r.baseline, r.activation, *r.curve}) > 1 for r in results]
        rows = [row for row, r in enumerate(results) if r.status == "dead" and moved[row]]
        if not rows or "retry" not in request.method.when or units[0].together > 1:
            return results
        recipe = request.method.choose_recipe(*self.plan.cases, "retry")
        stages = recipe.schedule(request.space, request.steps)
        priors = [x for x in self.plan.priors if recipe.natural or not isinstance(x, Natural)]
        plan = replace(self.plan, recipe=recipe, stages=stages, priors=priors)
        second = self._draw(plan, [units[row] for row in rows], lambda _: None)
        risen = {row: r for row, r in zip(rows, second, strict=True) if r.status == "ok"}
        return [risen.get(row, result) for row, result in enumerate(results)]

    def _fed(self, units: Group, results: list[Result]) -> list[Result]:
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
            return results
        own = [units[row] for row in rows]
        inputs = [
            replace(unit, parts=((1.0, (_moved(unit.terms[0], feeder.name),)),)) for unit in own
        ]
        feeding = self._feeding = self._feeding or Batches(self.request, inputs[0])
        feeding.tuned.choose([unit.channel or 0 for unit in own])
        second = self._judged(plan, own, optimize(feeding.plan, inputs, lambda _: None))
        better = {
            row: result
            for row, result in zip(rows, second, strict=True)
            if result.status == "ok"
            and (results[row].status == "dead" or (result.activation or 0) > 0)
        }
        return [better.get(row, result) for row, result in enumerate(results)]


def _moved(term: Term, layer: str) -> Term:
    """The same channel in another layer, whose positions may be others."""
    moved = replace(term, layer=layer)
    return replace(moved, at=None) if isinstance(moved, Neuron) else moved
