"""Fits a universal perturbation, and adds it to images."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from brittle.attacks.universal import Fit
from brittle.engine.altered import Alter, Altered
from brittle.engine.bench import Bench, make_task
from brittle.engine.oracle import Ledger, WatchedModel
from brittle.engine.rows import chunks
from brittle.plan import Case, FitUniversal, Unit
from brittle.records import Pattern
from brittle.seeding import keyed_seed


def fit_steps(
    bench: Bench, unit: Unit, job: FitUniversal, radius: float, fit: Fit
) -> Iterator[None]:
    """Advance `fit` from wherever it stands, and yield after each step."""
    attack, model = job.attack, bench.search_model(job.tuned)
    cases = [case for case in unit.cases if case.clean_prediction is not None]
    in_a_pass = math.ceil(len(cases) / attack.batch)

    @lru_cache(1)
    def batches(epoch: int) -> list[Sequence[Case]]:
        rng = np.random.default_rng(keyed_seed(unit.seed, "universal", epoch))
        order = rng.permutation(len(cases)) if attack.shuffle else range(len(cases))
        return list(chunks([cases[index] for index in order], attack.batch))

    for step in range(int(fit.step), attack.batches if radius and cases else 0):
        batch, total = batches(step // in_a_pass)[step % in_a_pass], torch.zeros_like(fit.momentum)
        for part in chunks(batch, bench.batch_size):
            task = make_task(unit, part, bench.pixels(part), radius)
            oracle = WatchedModel(model, task, Ledger.blank(task), attack)
            total += attack.gradient(oracle, task.clean, fit)
        attack.step(fit, total / len(batch), radius)
        yield


def with_patterns(unit: Unit, job: FitUniversal, patterns: Sequence[Pattern]) -> Alter:
    def alter(cases: Sequence[Case], clean: Tensor) -> Iterator[Altered]:
        for pattern in patterns:
            pixels = job.attack.applied(clean, torch.tensor(pattern.perturbation).to(clean))
            stuck = (
                pattern.source == unit.model and pattern.radius and not pattern.perturbation.any()
            )
            yield Altered(
                pixels,
                pattern.source,
                radius=pattern.radius,
                zero_gradient=[bool(stuck)] * len(cases),
                any_range=not job.attack.clip,
            )

    return alter
