"""The strong study. It starts from other studies' examples, and can go on at a higher effort."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

from brittle.attacks.adaptive import History
from brittle.attacks.rounds import FIRST, LATER
from brittle.attacks.search import Known, Plan, Results
from brittle.attacks.strong import Strong
from brittle.core.naming import file_stem
from brittle.core.records import ImageResult, Record
from brittle.data.source import Item
from brittle.engine.rows import Image
from brittle.studies.attack import AttackStudy
from brittle.studies.base import StudyConfig
from brittle.studies.context import RunContext
from brittle.studies.measurement import Measurement, Progress
from brittle.studies.outcomes import add_files, needs_attack, to_record, unattacked
from brittle.studies.pgd import QUICK
from brittle.studies.searches import DEFAULT, run_attack, run_plans
from brittle.studies.starts import checked, start_file, unpacked
from brittle.studies.task import LoadedModel, Phase, Sample, Task

STARTS_FROM = ("fgsm", "pgd", QUICK)
# The linear model and the late rounds are in fp32, and most images are searched at a small radius.
SHARE_IN_HALF = 0.2


@dataclass
class Earlier:
    """What the run folder holds of one image. `task.inputs` has one for each."""

    file: str  # for its histories
    histories: dict[float, History] = field(default_factory=dict)  # at the radii that it withstood
    records: dict[float | None, Record] = field(default_factory=dict)  # this study's, by radius
    examples: list[Record] = field(default_factory=list)  # the successes of this and other studies
    start: bytes | None = None  # where quick PGD ended

    def has_example_like(self, record: Record) -> bool:
        """Whether one that it has already serves the same target, at as small a radius."""
        alike = (each for each in self.examples if each.target == record.target)
        return any((each.eps or 0) <= (record.eps or 0) for each in alike)

    def examples_for(self, sample: Sample) -> list[Record]:
        return [example for example in self.examples if example.target == sample.target]


class StrongStudy(AttackStudy):
    def __init__(self) -> None:
        super().__init__("strong", Strong)

    def measurements(self, config: StudyConfig) -> list[Measurement]:
        attack, description, _ = self.configure(config)
        stored = config.stored.get(
            description.key
        )  # perhaps a user's attack, which is refused later
        if stored and stored.effort:  # a lower effort has nothing to add
            attack = attack.model_copy(update={"effort": max(attack.effort, stored.effort)})
            description.raised_efforts = dict(stored.raised_efforts)
        description.effort = description.settings["effort"] = attack.effort
        description.method = (
            f"{attack.method()} Any example that FGSM or PGD had found in this run counts, with no "
            "search, at its radius and every larger one."
        )
        measurement = StrongMeasurement(
            description=description,
            run=partial(_run, attack),
            passes=attack.passes(),
            needs=attack.access,
            phase=Phase.REFINE,
            follows_eps=True,
            may_add_radii=self.may_add_radii(config, attack),
            half_precision_epsilons=() if config.run.protocol == "paper" else description.radii,
            share_in_half=SHARE_IN_HALF,
            may_raise_effort="effort" not in config.options,
        )
        return [measurement]


@dataclass(kw_only=True)
class StrongMeasurement(Measurement):
    may_raise_effort: bool  # one that the user set is kept

    def task(self, model: str, items: Sequence[Item], **changes: Any) -> Task:
        effort = self.description.effort_for(model)
        description = self.description.model_copy(update={"effort": effort})
        return super().task(model, items, description=description, **changes)

    def load(self, context: RunContext, task: Task) -> Task:
        store, folder = context.store, f"searches/{self.description.key}/{file_stem(task.model)}"
        earlier = {i.id: Earlier(f"{folder}/{file_stem(i.id)}.json") for i in task.items}

        def records(study: str) -> Iterator[Record]:
            rows = context.records(task.model, f"{study}-{self.description.norm}", task.items)
            return (Record(**row) for row in rows)

        for record in records(self.description.study):
            earlier[record.image].records[record.eps] = record
            if record.attack:
                earlier[record.image].examples.append(record)
        for record in chain.from_iterable(map(records, STARTS_FROM)):
            image = earlier[record.image]
            # A task has thousands of images, so each keeps only the examples that can come first.
            if record.succeeded and not image.has_example_like(record):
                # Its exported file stays with its own study.
                image.examples.append(replace(record, file="", png_fooled=None))
        for name, image in earlier.items():
            image.start = store.read(start_file(self.description.norm, task.model, name), checked)
            # A history that no record vouches for may be left from a run with other weights.
            searched = {eps for eps, record in image.records.items() if record.round_passes}
            stored = store.read(image.file, _histories) or {}
            image.histories = {eps: history for eps, history in stored.items() if eps in searched}
        return replace(super().load(context, task), inputs=earlier)

    def save(self, context: RunContext, task: Task, outputs: Iterable[Any]) -> Progress:
        yield from super().save(context, task, outputs)
        for item in task.items:  # only now that every record is saved
            context.store.files.remove(start_file(self.description.norm, task.model, item.id))

    def halved_searches(self) -> str:
        rounds = sum(not each.in_fp32 for each in (FIRST, *LATER))
        return f"the PGD of the first {rounds} rounds of {self.description.title}"


def _run(attack: Strong, model: LoadedModel, task: Task) -> Iterator[list[ImageResult]]:
    attack = attack.model_copy(update={"effort": task.description.effort})
    if model.draws:
        return run_attack(attack, DEFAULT, model, task)
    problem = model.problem(task.description.study, task.description.radii)

    def plan(sample: Sample, image: Image) -> Plan[Results]:
        earlier: Earlier = task.inputs[sample.item.id]
        broken_at = min((each.eps or 0 for each in earlier.examples_for(sample)), default=math.inf)
        known = Known(broken_at if needs_attack(sample) else 0, states=earlier.histories)
        if start := earlier.start:
            known = known._replace(start=lambda: unpacked(start, image.pixels).to(model.device))
        return attack.plan(problem._replace(known=known))

    return run_plans(model, task, DEFAULT.tuned, plan, partial(_records, task))


def _records(task: Task, sample: Sample, image: Image, results: Results) -> ImageResult:
    """Make a record at every radius, from this run's searches and from what was known before."""
    earlier: Earlier = task.inputs[sample.item.id]
    made, histories = ImageResult(), dict(earlier.histories)
    for eps in task.description.radii:
        record = earlier.records.get(eps)
        example = next((e for e in earlier.examples_for(sample) if (e.eps or 0) <= eps), None)
        if found := results.get(eps):
            history: History = found.state
            record = to_record(task, sample, eps, found)
            record.round_passes, record.round_efforts = history.passes, history.efforts
            record = add_files(made, task, record, found, image)
            # One that ended in an example stays as it was, in case its record is never written.
            if not found.fooled:
                histories[eps] = history
        elif example and not (record and record.attack):
            record = _carried(example, eps)
        record = record or to_record(task, sample, eps, unattacked(sample))
        if made.records and made.records[-1].attack and not record.attack:  # a NaN stopped it here
            record = replace(_carried(made.records[-1], eps), queries=record.queries)
        made.records.append(
            replace(record, study=task.description.study, effort=task.description.effort)
        )
    if histories != earlier.histories:
        stored = {eps: asdict(history) for eps, history in histories.items()}
        made.files[earlier.file] = json.dumps(stored).encode()
    return made


def _carried(example: Record, eps: float) -> Record:
    return replace(example, eps=eps, queries=0, round_passes=None, round_efforts=None)


def _histories(content: bytes) -> dict[float, History]:
    return {float(eps): History.restore(**fields) for eps, fields in json.loads(content).items()}
