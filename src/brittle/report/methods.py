"""A paragraph for a paper's methods section, which states what was run."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from brittle.analysis.analyse import Analysis
from brittle.analysis.calibration import BINS
from brittle.analysis.grids import unscored
from brittle.analysis.looks import share_of_look
from brittle.analysis.notes import merged, remedies
from brittle.analysis.statistics import ALPHA
from brittle.analysis.withholding import WITHHELD
from brittle.core.errors import listed
from brittle.core.radii import NORMS, format_radius
from brittle.core.records import SHIFTS
from brittle.report.proofs import assumptions
from brittle.store.manifest import Looks, Manifest, MeasurementEntry, ModelEntry, Note

UNSAID = {"norm", "eps", "export", "revision", "fit_images", "quick", "code", "saved", "frost"}
UNSAID |= {"held_out", "conditions"}
UNUSED_WHEN_QUICK = {"travel", "stable_loss", "loss"}
DESCRIBED = ("radius", "distance", "proof", "corruptions", "conditions")  # their method is stated
# These are how the attack is usually understood, so a reader needs no word of them.
USUAL = [("protocol", "default"), ("restarts", 1)]
USUAL += [(key, True) for key in ("stable_loss", "clip", "shuffle", "anneal", "memory")]
USUAL += [(key, False) for key in ("fixed_schedule", "original", "tanh")]
PHRASES = {
    **{key: f"{{}} {key}" for key in ("steps", "queries", "restarts", "rounds", "batches")},
    **{key: f"{{}} {key}" for key in ("places", "rotations", "shifts", "probes", "tiles")},
    **{key: f"the {key} {{}}" for key in ("severities", "filters", "target")},
    "targets": "{} target classes",
    "classes": "{} classes",
    "names": "the corruptions {}",
    "loss": "the {} loss",
    "travel": "steps that add up to {} radii",
    "step_size": "a step size of {}",
    "effort": "an effort of {}",
    "batch": "{} images a batch",
    "rate": "a learning rate of {}",
    "protocol": "the protocol of Benz et al.",
}
SWITCHES = {
    ("random_start", True): "a random start",
    ("random_start", False): "no random start",
    ("original", True): "its authors' own algorithm",
}
NAMES = {"ce": "cross-entropy", "dlr": "DLR"}
SENTENCE_END = re.compile(r"(?<=\.) (?=[A-Z-])")
ADVICE = re.compile(r"(?<![\w-])--[a-z]|\bbrittle [a-z]|^Give |in its options")

ON_A_RANDOM_MODEL = {
    "autoattack": "its rand version: APGD on the cross-entropy and on the DLR loss",
    "strong": (
        "no rounds, but PGD on the margin to each likely class, then PGD on the share of wrong "
        "draws, and random search for as long as that gained"
    ),
    "patch": "no random search",
}


def methods(analysis: Analysis) -> str:
    return " ".join(_sentences(analysis))


def _sentences(analysis: Analysis) -> Iterator[str]:
    run, data = analysis.manifest, analysis.manifest.data
    versions = {"{brittle}, torch {torch}".format(**c.versions): None for c in run.invocations}
    resized = "images" if data.resize.always else "images of another size"
    yield (
        f"We evaluated {_models(analysis)} with Brittle ({'; '.join(versions)}) on "
        f"{len(analysis.images)} of the {data.available} images of {data.name} (seed {run.seed})."
    )
    yield (
        f"Every model was given the same pixels, in [0, 1] at {data.shape[1]} × {data.shape[2]}, "
        f"where radii were measured; {resized} were {data.resize.describe(data.crop)}."
    )
    yield from _facts(data.notes)
    if data.restricted:
        yield "Only the outputs of the data's classes competed."
    yield from (_chosen(norm, radii) for norm, radii in run.auto_eps.items())
    for worst in analysis.worst_cases:
        if added := [
            format_radius(r, worst.description.norm) for r in worst.description.added_radii
        ]:
            title = NORMS[worst.description.norm].title
            yield f"No model fell at the default {title} radii, so we added {listed(added)}."
    for entry in (entry for entry in run.measurements.values() if entry.kind != "clean"):
        yield _study(entry)
        yield from assumptions(entry, run) if entry.kind == "proof" else ()
    for name, model in run.models.items():
        ran = (entry for entry in run.measurements.values() if name in entry.images)
        halved = list(dict.fromkeys(entry.half_precision for entry in ran if entry.half_precision))
        if halved and set(model.precisions_used) - {"fp32"}:
            yield (
                f"On {name}, {listed(halved)} ran in {', and in '.join(model.precisions_used)}. "
                "Every other search ran in fp32."
            )
    yield from remedies(run)
    for name, model in run.models.items():
        yield from () if model.smoothing else _adaptive(name, model, run)
    yield from (union.description.method for union in analysis.unions)
    yield "Every result was judged by the model itself, with any PyTorch module in fp32."
    if titles := list(dict.fromkeys(curve.description.title for curve in analysis.all_attacks)):
        yield f"The worst case is over {listed(titles)}, for each image."
    yield "Accuracies have 95% Wilson intervals."
    if len(run.models) > 1:
        yield "Models were compared by exact paired sign-flip tests, with Holm's correction."
    if analysis.groups.named:
        yield _groups()
    if run.looks and run.looks.images:
        yield _looks(run.looks)
    if analysis.calibrations:
        yield f"The expected calibration error has {BINS} bins of equal width."
    if any(grid.is_shifted for grid in analysis.grids):
        yield "Falls on other test sets have Newcombe's intervals for independent samples."
    if columns := [by for by in analysis.slicing.columns if by != analysis.slicing.of_classes]:
        yield (
            f"Each slice by {listed(columns)} was compared with the other images by Fisher's exact "
            "test, with Bonferroni's correction."
        )
    yield from _facts(note for note in analysis.notes if note not in data.notes)


def _models(analysis: Analysis) -> str:
    """Name each model with its checkpoint, or a group with its number of members."""
    named = []
    for name, members in analysis.groups.members.items():
        model = analysis.manifest.models[members[0]]
        facts = [] if model.origin == name else [model.origin]
        facts += [f"an export of {model.reference}"] if model.reference else []
        facts = [f"{len(members)} models"] if members[1:] else facts
        named.append(f"{name} ({'; '.join(facts)})" if facts else name)
    return listed(named)


def _facts(notes: Iterable[Note]) -> Iterator[str]:
    """The notes' findings, without their advice, which is for whoever runs the command."""
    for note in merged(notes):
        sentences = SENTENCE_END.split(note.public)
        if note.gap != WITHHELD:
            sentences = sentences[:1]
        yield from (sentence for sentence in sentences if not ADVICE.search(sentence))


def _adaptive(name: str, model: ModelEntry, run: Manifest) -> Iterator[str]:
    if model.surrogate and "surrogate" not in model.remedies:
        yield f"The backward pass of {name} used {model.surrogate} (BPDA)."
    if model.draws:
        yield (
            f"{name} is random: each gradient was averaged over {model.draws} draws (EOT), no "
            "search ended early, and each image's example was chosen on one set of draws and "
            "scored on another."
        )
        if any(entry.is_own for entry in run.measurements.values()):
            yield "An attack that was given as a function got one draw a pass, with no averaging."
        for entry in {entry.study: entry for entry in run.measurements.values()}.values():
            if entry.study in ON_A_RANDOM_MODEL:
                yield f"On it, {entry.title} ran {ON_A_RANDOM_MODEL[entry.study]}."


def _looks(looks: Looks) -> str:
    level = ALPHA * share_of_look(len(looks.images))
    return (
        "Images were added until the comparisons were decided or no more could be run, with the "
        f"results examined at {listed(list(map(str, looks.images)))} images. To hold over all such "
        f"looks, each interval and test has a level of {100 * level:.2g}% (Bonferroni). A pair was "
        f"called alike if two one-sided tests put its gap within ±{100 * looks.margin:g} points."
    )


def _groups() -> str:
    return (
        "A group's value is its members' "
        "mean, and its interval allows for their spread as well. Groups were compared by Student's "
        "test with members and images as crossed random effects, Satterthwaite's degrees of "
        "freedom and Holm's correction."
    )


def _chosen(norm: str, radii: list[float]) -> str:
    chosen = listed([format_radius(radius, norm) for radius in radii])
    return (
        f"The {NORMS[norm].title} radii {chosen} were chosen to span the fall in accuracy under "
        "quick PGD, on a seeded sample of the same images."
    )


def _study(entry: MeasurementEntry) -> str:
    radii = listed([format_radius(radius, entry.norm) for radius in entry.radii])
    norm = NORMS[entry.norm].title if entry.norm and not NORMS[entry.norm].meaning else ""
    at = f" at {f'{norm} {radii}'.strip()}" if radii and entry.kind != "distance" else ""
    at = at or (f" in {norm}" if norm else "")
    counts = listed([str(count - unscored(entry)) for count in sorted(set(entry.images.values()))])
    others = " others" if unscored(entry) else ""
    fitted = f", fitted on {entry.fitted_on}{others}" if entry.fitted_on else ""
    revision = [f"revision {entry.revision} of its code"] if entry.revision > 1 else []
    # Those of proofs are stated with their assumptions.
    settings = listed([*(() if entry.kind == "proof" else _settings(entry)), *revision])
    gist, *rest = SENTENCE_END.split(entry.method if entry.kind in DESCRIBED else "")
    gist = gist[0].lower() + gist[1:] if re.match(r"[A-Z][a-z]*[ .,]", gist) else gist
    what = f" ({gist.removesuffix('.')})" if gist else ""
    how = "".join(f" {sentence}" for sentence in rest)
    how += "".join(
        f" On {model}, the effort rose to {effort:g} while accuracy was still falling."
        for model, effort in entry.raised_efforts.items()
        if effort == entry.effort_for(model)
    )
    verb = "was scored" if entry.study == SHIFTS else "ran"
    using = f", with {settings}" if settings else ""
    return f"{entry.title}{what} {verb}{at} on {counts} images{fitted}{using}.{how}"


def _settings(entry: MeasurementEntry) -> Iterator[str]:
    """Put the settings that shape its results into words."""
    unsaid = UNSAID | UNUSED_WHEN_QUICK if entry.settings.get("quick") else UNSAID
    for key, value in entry.settings.items():
        if key in unsaid or (key, value) in USUAL:
            continue
        if isinstance(value, bool):
            yield SWITCHES.get((key, value), f"{key.replace('_', ' ')} {'on' if value else 'off'}")
        elif value:  # a zero or an empty text leaves the choice to the attack
            yield PHRASES.get(key, f"{key.replace('_', ' ')} {{}}").format(_written(value))


def _written(value: Any) -> str:
    if isinstance(value, list | tuple):
        return listed(list(map(_written, value)))
    return (
        f"{value:g}" if isinstance(value, float) else NAMES.get(value, str(value).replace("_", " "))
    )
