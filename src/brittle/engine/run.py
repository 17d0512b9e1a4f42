"""Runs many images' plans side by side, by gathering their searches into pools."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Generic, TypeVar

from brittle.attacks.search import Plan, Result, Search
from brittle.engine.model import Copy, Model, may_be_at_fault
from brittle.engine.pool import Kind, Pool, RunOptions
from brittle.engine.rows import Image

T = TypeVar("T")

# An interrupted run is scored up to its first unfinished image, so none may lag by more images.
MOST_BEHIND = 1024


@dataclass(slots=True, eq=False)
class _Job(Generic[T]):
    """One image's plan, and the wave of searches that it waits for."""

    image: Image
    plan: Plan[T]
    place: int  # in the order of the images
    results: dict[int, Result] = field(default_factory=dict)  # by place in the wave
    pools: list["Pool[_Row]"] = field(default_factory=list)  # of each search of the wave
    fewest_queries: float = math.inf  # of an example that ends the wave


@dataclass(slots=True)
class _Row:
    image: Image
    search: Search
    job: _Job[Any]
    index: int  # in its wave
    on_a_copy: Result | None = None  # the first try, if this is the second


def run(
    model: Model[Any], plans: Iterable[tuple[Image, Plan[T]]], options: RunOptions
) -> Iterator[list[tuple[Image, T]]]:
    """After each step, yield the images whose plans have ended, with what those returned."""
    scheduler: _Scheduler[T] = _Scheduler(model, options)
    unstarted = iter(plans)
    while True:
        # An image is read only when no pool is full, which keeps memory flat.
        while not scheduler.is_full and (planned := next(unstarted, None)):
            scheduler.start(*planned)
        is_idle = not scheduler.jobs
        if not is_idle:
            scheduler.step()
        finished, scheduler.finished = scheduler.finished, []
        yield finished
        if is_idle:
            return


class _Scheduler(Generic[T]):
    def __init__(self, model: Model[Any], options: RunOptions) -> None:
        self.model, self.options = model, options
        self.pools: dict[Kind, Pool[_Row]] = {}
        self.fastest_copy = cache(partial(model.fastest_copy, precision=options.precision))
        self.deciding: set[_Job[T]] = set()  # their waves have an example, and searches under way
        self.jobs: dict[_Job[T], None] = {}  # unfinished, the oldest first
        self.started, self.finished = 0, list[tuple[Image, T]]()

    @property
    def is_full(self) -> bool:
        return any(len(pool) >= self.model.batch_size for pool in self.pools.values())

    def start(self, image: Image, plan: Plan[T]) -> None:
        job = _Job(image, plan, self.started)
        self.jobs[job], self.started = None, self.started + 1
        self._advance(job, None)

    def step(self) -> None:
        """Advance the fullest pool, or the one that a lagging image waits for."""
        pool, oldest = max(self.pools.values(), key=len), next(iter(self.jobs))
        if self.started - oldest.place > max(MOST_BEHIND, 4 * self.model.batch_size):
            pool = next(p for index, p in enumerate(oldest.pools) if index not in oldest.results)
        for row, result in pool.step():
            self._take(row, result, pool.kind)
        if self.deciding:
            for row, queries in pool.drop(lambda row, n: n >= row.job.fewest_queries):
                self._store(row, Result(queries=queries))

    def _advance(self, job: _Job[T], results: list[Result] | None) -> None:
        try:
            wave = job.plan.send(results)  # type: ignore[arg-type]
            while not wave:
                wave = job.plan.send([])
        except StopIteration as end:
            self.finished.append((job.image, end.value))
            del self.jobs[job]
            return
        job.results, job.fewest_queries = {}, math.inf
        job.pools = list(map(self._fastest_pool, wave))
        for index, search in enumerate(wave):
            job.pools[index].waiting.append(_Row(job.image, search, job, index))

    def _fastest_pool(self, search: Search) -> Pool[_Row]:
        copy = self.fastest_copy(search.attack, search.eps, in_fp32=search.in_fp32)
        return self._pool(
            Kind(search.attack, copy, search.stop_early, search.judge_last, search.draws)
        )

    def _pool(self, kind: Kind) -> Pool[_Row]:
        if (pool := self.pools.get(kind)) is None:
            pool = self.pools[kind] = Pool(self.model, kind, self.options)
        return pool

    def _take(self, row: _Row, result: Result, kind: Kind) -> None:
        """Keep a search's result, or run it again on the model itself if the copy was at fault."""
        erred = result.rejected or result.failed
        if not result.fooled and may_be_at_fault(kind.copy, erred, result.zero_gradient):
            row.on_a_copy, row.job.pools[row.index] = result, self._pool(kind._replace(copy=Copy()))
            row.job.pools[row.index].waiting.append(row)
        else:
            self._store(row, result)

    def _store(self, row: _Row, result: Result) -> None:
        job = row.job
        result.in_half = job.pools[row.index].kind.copy.rounds_logits
        if first := row.on_a_copy:
            result.gradients += first.gradients
            # A query attack's count is what an attacker would have asked of the model itself.
            result.queries += 0 if row.search.attack.counted() else first.queries
        job.results[row.index] = result
        if result.fooled and row.search.stop_early and len(job.pools) > 1:
            job.fewest_queries = min(job.fewest_queries, result.queries)
            self.deciding.add(job)
        if len(job.results) == len(job.pools):
            results = [job.results[index] for index in range(len(job.pools))]
            if job in self.deciding:
                self.deciding.remove(job)
                results = _as_of_the_first_example(results)
            self._advance(job, results)


def _as_of_the_first_example(results: list[Result]) -> list[Result]:
    """Cut the other searches off at the example with the fewest queries, however far they ran."""
    winner = min((result for result in results if result.fooled), key=lambda r: r.queries)
    return [
        result
        if result is winner or result.queries < winner.queries
        else Result(queries=winner.queries, probes=winner.probes, gradients=winner.gradients)
        for result in results
    ]
