"""The study that proves a lower bound, on the images that the strong study leaves standing."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial

from pydantic import Field
from torch import Tensor

from brittle.attacks.strong import Strong
from brittle.bounds import smoothing
from brittle.bounds.network import Network, network_of
from brittle.bounds.proof import EFFORT, Proof, prove
from brittle.bounds.tracing import Unsupported
from brittle.config.options import Options
from brittle.core.errors import BrittleError
from brittle.core.radii import NORMS
from brittle.core.records import CERTIFY, Description, ImageResult, Record, Status
from brittle.core.seeding import keyed_seed
from brittle.store.manifest import MeasurementEntry
from brittle.studies.attack import AttackStudy
from brittle.studies.base import Setting, StudyConfig, settings_of
from brittle.studies.context import RunContext
from brittle.studies.measurement import Measurement
from brittle.studies.task import LoadedModel, Phase, Sample, Task, pixels_of

SHARED_WITH_STRONG = ("norm", "eps")
SMOOTHING = "smoothing"  # as a method of proof
PASSES = 30  # a guess at one image's cost, which for a smoothed model is in votes
METHOD = (
    "An image is broken if it is wrong when clean or an attack has an example, proved if no "
    "change within the radius can make it wrong, and otherwise open."
)


class CertifyOptions(Options):
    effort: int = Field(
        EFFORT, ge=0, description="the most subproblems that branching may take for an image"
    )
    draws: int = Field(
        smoothing.DRAWS, ge=1, description="the most noisy copies of an image, if it is smoothed"
    )
    alpha: float = Field(
        smoothing.ALPHA,
        gt=0,
        lt=0.5,
        description="the most probability that a smoothed model's certificate is wrong",
    )


class CertifyStudy(AttackStudy):
    """Its norm and radii are chosen as the strong study's are."""

    def __init__(self) -> None:
        super().__init__(CERTIFY, Strong, title="Proofs")
        self.summary = "Proves which images no attack can break. It runs after the strong study."
        self.radii = {norm: Strong.radii[norm] for norm in ("linf", "l2")}
        self.takes_a_target = False

    def settings(self) -> list[Setting]:
        shared = [setting for setting in super().settings() if setting.key in SHARED_WITH_STRONG]
        return [*shared, *settings_of(CertifyOptions)]

    def measurements(self, config: StudyConfig) -> list[Measurement]:
        own = dict(config.options)
        shared = {key: own.pop(key) for key in SHARED_WITH_STRONG if key in own}
        options = CertifyOptions.read(own, f"{CERTIFY}.", also=SHARED_WITH_STRONG)
        attack, of_attack, _ = self.configure(config._replace(options=shared))
        if stored := config.stored.get(of_attack.key):  # a lower effort has nothing to add
            options = options.model_copy(update={"effort": max(options.effort, stored.effort or 0)})
        description = Description(
            **of_attack.model_dump(include={"study", "norm", "title", "radii", "added_radii"}),
            kind="proof",
            method=METHOD,
            effort=options.effort,
            settings={"eps": of_attack.epsilons, **options.model_dump()},
        )
        measurement = CertifyMeasurement(
            description=description,
            run=partial(_run, options),
            passes=PASSES,
            phase=Phase.PROVE,
            follows_eps=True,
            may_add_radii=self.may_add_radii(config, attack),
        )
        return [measurement]


@dataclass
class Earlier:
    """What the run folder holds of one image. `task.inputs` has one for each."""

    records: dict[float | None, Record] = field(default_factory=dict)  # this study's, by radius
    examples: list[Record] = field(default_factory=list)  # the strong study's

    def example_within(self, radius: float) -> Record | None:
        return next((each for each in self.examples if (each.eps or 0) <= radius), None)


class CertifyMeasurement(Measurement):
    def try_model(self, loaded: LoadedModel, context: RunContext) -> None:
        name, stored = loaded.module.name, context.stored.get(self.description.key)
        if loaded.smoothing and self.description.norm != "l2":
            raise BrittleError(
                f"{name} is smoothed, which certifies radii in L2, not in "
                f"{NORMS[self.description.norm].title}. Pass --norm l2."
            )
        if not (loaded.smoothing or (stored and name in stored.images)):
            _network(loaded, pixels_of(context.reader, context.items[:1], loaded)[0])

    def check_models(self, context: RunContext) -> None:
        for name, model in context.models.items():
            if model.entry.draws and not model.entry.smoothing:
                raise _refusal(name, "is random")

    def entry(self, context: RunContext) -> MeasurementEntry:
        """Note each radius that is too large for a smoothed model's noise and draws."""
        entry = super().entry(context)
        for name, model in context.models.items():
            given = model.entry.smoothing, entry.settings["draws"], entry.settings["alpha"]
            if (
                model.entry.smoothing
                and (most := smoothing.largest_radius(*given)) < entry.radii[-1]
            ):
                entry.notes.append(
                    f"With its noise and these draws, {name} can't be certified beyond a radius "
                    f"of {max(most, 0):.3g}."
                )
        return entry

    def load(self, context: RunContext, task: Task) -> Task:
        earlier = {item.id: Earlier() for item in task.items}
        for row in context.records(task.model, self.description.key, task.items):
            earlier[row["image"]].records[row["eps"]] = Record(**row)
        for row in context.records(task.model, f"strong-{self.description.norm}", task.items):
            if row["attack"]:
                earlier[row["image"]].examples.append(Record(**row))
        return replace(super().load(context, task), inputs=earlier)


def _refusal(name: str, reason: object) -> BrittleError:
    return BrittleError(
        f"Brittle can't prove bounds for {name}, which {reason}. Give it the option 'smoothing', "
        "such as 0.25, to certify its vote under noise in L2. That works for any model."
    )


def _network(loaded: LoadedModel, image: Tensor) -> Network:
    try:
        return network_of(loaded.module, image)
    except Unsupported as reason:
        raise _refusal(loaded.module.name, reason) from None


def _run(options: CertifyOptions, loaded: LoadedModel, task: Task) -> Iterator[list[ImageResult]]:
    def pixels(sample: Sample) -> Tensor:
        return pixels_of(task.read, [sample.item], loaded)[0]

    network = cache(lambda: _network(loaded, pixels(task.samples[0])))
    for sample in task.samples:
        earlier: Earlier = task.inputs[sample.item.id]
        known = _stored_proof(earlier.records)
        radii = _open_radii(task, sample, earlier, known, bool(loaded.smoothing))
        found = Proof()
        if radii and loaded.smoothing:
            seed = keyed_seed(task.seed, CERTIFY, sample.item.id)
            found = _by_smoothing(options, loaded, pixels(sample), sample.aim, radii, seed)
        elif radii:
            found = _by_bounds(options, loaded, network, pixels(sample), sample.aim, radii, task)
        best = max(known, found, key=lambda proof: -1 if proof.radius is None else proof.radius)
        best = best._replace(subproblems=known.subproblems + found.subproblems)
        yield [ImageResult(list(_records(task, sample, earlier, best)))]


def _stored_proof(records: Mapping[float | None, Record]) -> Proof:
    """The image's proof, with the work that it has had so far."""
    spent = sum(record.queries for record in records.values())
    proved = [record for record in records.values() if record.proved_radius is not None]
    if not proved:
        return Proof(subproblems=spent)
    # Only smoothing can certify a radius below all of the run's, where no record names it.
    method = max(record.condition for record in proved) or SMOOTHING
    return Proof(proved[0].proved_radius, method, spent)


def _open_radii(
    task: Task, sample: Sample, earlier: Earlier, known: Proof, is_smoothed: bool
) -> list[float]:
    """The radii that are worth a try: neither broken nor proved, nor tried as hard before."""
    if sample.clean_prediction is None or sample.clean_prediction != sample.label:
        return []
    radii = []
    for radius in task.description.radii:
        if known.radius is not None and radius <= known.radius:
            continue
        tried = earlier.records.get(radius)
        if earlier.example_within(radius):
            break
        if tried and (is_smoothed or tried.effort == task.description.effort):
            break
        radii.append(radius)
    return radii


def _by_bounds(
    options: CertifyOptions,
    loaded: LoadedModel,
    network: Callable[[], Network],
    image: Tensor,
    label: int,
    radii: Sequence[float],
    task: Task,
) -> Proof:
    try:
        slack = network().slack(loaded.module, image[None])
    except Unsupported as reason:
        raise _refusal(task.model, reason) from None
    return prove(network(), image, label, radii, task.description.norm, slack, options.effort)


def _by_smoothing(
    options: CertifyOptions,
    loaded: LoadedModel,
    image: Tensor,
    label: int,
    radii: Sequence[float],
    seed: int,
) -> Proof:
    """The clean study's vote chose the class, on other draws than these."""
    with loaded.under_noise(image, seed) as answers:
        found = smoothing.certify(
            lambda count: int((answers(count) == label).sum()),
            radii,
            loaded.smoothing,
            options.draws,
            options.alpha,
        )
    return Proof(found.radius, SMOOTHING, found.draws)


def _records(task: Task, sample: Sample, earlier: Earlier, proof: Proof) -> Iterator[Record]:
    """`correct` is true if the image is proved, false if it is broken, and empty if it is open."""
    description, has_answer = task.description, sample.clean_prediction is not None
    for radius in description.radii:
        is_proved = proof.radius is not None and radius <= proof.radius
        example = earlier.example_within(radius)
        answer = example.prediction if example else sample.clean_prediction
        is_known = has_answer and (is_proved or answer != sample.label)
        yield Record(
            study=description.study,
            model=task.model,
            condition=proof.method if is_proved else "",
            norm=description.norm,
            eps=radius,
            image=sample.item.id,
            label=sample.label,
            prediction=answer if is_known else None,
            correct=answer == sample.label if is_known else None,
            queries=proof.subproblems if radius == description.radii[0] else 0,
            status=Status.OK if has_answer else Status.NUMERICAL_FAILURE,
            effort=description.effort,
            proved_radius=proof.radius,
        )
