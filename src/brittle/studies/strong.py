"""The strong study. It starts from other studies' examples, and can go on at a higher effort."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from brittle.attacks.base import History
from brittle.attacks.strong import Strong
from brittle.core.naming import file_stem
from brittle.core.records import Record
from brittle.engine.adaptive import Earlier, run_adaptive
from brittle.engine.task import Phase, Task
from brittle.studies.attack import AttackStudy
from brittle.studies.base import StudyConfig
from brittle.studies.context import RunContext
from brittle.studies.measurement import Measurement
from brittle.studies.pgd import QUICK

STARTS_FROM = ("fgsm", "pgd", QUICK)


class StrongStudy(AttackStudy):
    def __init__(self) -> None:
        super().__init__("strong", Strong)

    def measurements(self, config: StudyConfig) -> list[Measurement]:
        attack, about, _ = self.configure(config)
        stored = config.stored.get(about.key)  # perhaps a user's attack, which is refused later
        if stored and stored.effort:  # a lower effort has nothing to add
            attack = attack.model_copy(update={"effort": max(attack.effort, stored.effort)})
        about.effort = about.settings["effort"] = attack.effort
        about.method = (
            f"{attack.method()} Any example that FGSM or PGD had found in this run counts, with no "
            "search, at its radius and every larger one."
        )
        measurement = StrongMeasurement(
            about=about,
            run=partial(run_adaptive, attack),
            passes=attack.passes(),
            needs=attack.access,
            phase=Phase.REFINE,
            follows_eps=True,
        )
        return [measurement]


class StrongMeasurement(Measurement):
    def load(self, context: RunContext, task: Task) -> Task:
        store, folder = context.store, f"searches/{self.about.key}/{file_stem(task.model)}"
        earlier = {i.id: Earlier(f"{folder}/{file_stem(i.id)}.json") for i in task.items}

        def records(study: str) -> Iterator[Record]:
            rows = context.records(task.model, f"{study}-{self.about.norm}", task.items)
            return (Record(**row) for row in rows)

        for record in records(self.about.study):
            earlier[record.image].records[record.eps] = record
            if record.attack:
                earlier[record.image].examples.append(record)
        for record in chain.from_iterable(map(records, STARTS_FROM)):
            if record.succeeded:  # its exported file stays with its own study
                earlier[record.image].examples.append(replace(record, file="", png_fooled=None))
        for image in earlier.values():
            # A history that no record vouches for may be left from a run with other weights.
            searched = {eps for eps, record in image.records.items() if record.round_passes}
            stored = store.read(image.file, _histories) or {}
            image.histories = {eps: history for eps, history in stored.items() if eps in searched}
        return replace(super().load(context, task), inputs=earlier)

    def trial_epsilons(self, context: RunContext) -> Sequence[float]:
        return self.about.radii if context.on_gpus else ()  # for TF32


def _histories(content: bytes) -> dict[float, History]:
    return {float(eps): History.restore(**fields) for eps, fields in json.loads(content).items()}
