"""A paragraph for a paper's methods section, which states what was run."""

from collections.abc import Iterator
from typing import Any

from brittle.analysis.analyse import Analysis
from brittle.analysis.grids import unscored
from brittle.analysis.notes import merged, remedies
from brittle.core.radii import NORMS, format_radius
from brittle.store.manifest import Manifest, MeasurementEntry, ModelEntry

UNSAID = {"norm", "eps", "export", "revision", "fit_images"}
UNUSED_WHEN_QUICK = {"travel", "stable_loss", "loss"}
DESCRIBED = ("radius", "distance", "corruptions", "conditions")  # kinds whose method is stated
UNSET = (("target", ""), ("step_size", 0))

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
    models = [_model(name, model, data.shape) for name, model in run.models.items()]
    resized = "images" if data.resize.always else "images of another size"
    yield (
        f"We evaluated {_listed(models)} with Brittle ({'; '.join(versions)}) on "
        f"{len(analysis.images)} of the {data.available} images of {data.name} (seed {run.seed})."
    )
    yield (
        f"Every model was given the same pixels, in [0, 1] at {data.shape[1]} × {data.shape[2]}, "
        f"where radii were measured; {resized} were {data.resize.describe(data.crop)}."
    )
    if data.restricted:
        yield "Only the outputs of the data's classes competed."
    yield from (_chosen(norm, radii) for norm, radii in run.auto_eps.items())
    for worst in analysis.worst_cases:
        if added := [
            format_radius(r, worst.description.norm) for r in worst.description.added_radii
        ]:
            title = NORMS[worst.description.norm].title
            yield f"No model fell at the default {title} radii, so we added {_listed(added)}."
    yield from (_study(entry) for entry in run.measurements.values() if entry.kind != "clean")
    for name, model in run.models.items():
        ran = (entry for entry in run.measurements.values() if name in entry.images)
        halved = list(dict.fromkeys(entry.half_precision for entry in ran if entry.half_precision))
        if halved and set(model.precisions_used) - {"fp32"}:
            yield (
                f"On {name}, {_listed(halved)} ran in {', and in '.join(model.precisions_used)}. "
                "Every other search ran in fp32."
            )
    yield from remedies(run)
    for name, model in run.models.items():
        yield from _adaptive(name, model, run)
    yield from (union.description.method for union in analysis.unions)
    yield "Every result was judged by the model itself, with any PyTorch module in fp32."
    if titles := list(dict.fromkeys(curve.description.title for curve in analysis.all_attacks)):
        yield f"The worst case is over {_listed(titles)}, for each image."
    yield "Accuracies have 95% Wilson intervals."
    if len(models) > 1:
        yield "Models were compared by exact paired sign-flip tests, with Holm's correction."
    if analysis.groups.named:
        yield _groups(analysis)
    yield from (f"Caution: {note}" for note in merged(analysis.notes))


def _model(name: str, model: ModelEntry, shape: tuple[int, ...]) -> str:
    facts = [] if model.origin == name else [model.origin]
    facts.append(f"{model.outputs} classes")
    facts += [f"mean {_written(model.mean)}", f"std {_written(model.std)}"]
    if model.size and model.size != shape[1:]:
        facts.append(f"resizing to {model.size[0]} × {model.size[1]} inside")
    if model.stored_precision not in ("", "float32"):
        facts.append(f"stored as {model.stored_precision}")
    return f"{name} ({'; '.join(facts)})"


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


def _groups(analysis: Analysis) -> str:
    sizes = _listed([f"{name} ({len(its)})" for name, its in analysis.groups.members.items()])
    return (
        f"The groups, with their numbers of members, were {sizes}. A group's value is its members' "
        "mean, and its interval allows for their spread as well. Groups were compared by Student's "
        "test with members and images as crossed random effects, Satterthwaite's degrees of "
        "freedom and Holm's correction."
    )


def _chosen(norm: str, radii: list[float]) -> str:
    listed = _listed([format_radius(radius, norm) for radius in radii])
    return (
        f"The {NORMS[norm].title} radii {listed} were chosen to span the fall in accuracy under "
        "quick PGD, on a seeded sample of the same images."
    )


def _study(entry: MeasurementEntry) -> str:
    radii = _listed([format_radius(radius, entry.norm) for radius in entry.radii])
    at = f" at {radii}" if radii and entry.kind != "distance" else ""
    counts = _listed([str(count - unscored(entry)) for count in sorted(set(entry.images.values()))])
    others = " others" if unscored(entry) else ""
    fitted = f", fitted on {entry.fitted_on}{others}" if entry.fitted_on else ""
    unsaid = UNSAID | UNUSED_WHEN_QUICK if entry.settings.get("quick") else UNSAID
    said = {k: v for k, v in entry.settings.items() if k not in unsaid and (k, v) not in UNSET}
    settings = [f"{key} = {_written(value)}" for key, value in said.items()]
    if entry.revision > 1:
        settings.append(f"revision = {entry.revision}")
    listed = f" ({'; '.join(settings)})" if settings else ""
    how = f" {entry.method}" if entry.kind in DESCRIBED else ""
    how += "".join(
        f" On {model}, the effort rose to {effort:g} while accuracy was still falling."
        for model, effort in entry.raised_efforts.items()
        if effort == entry.effort_for(model)
    )
    return f"{entry.heading} ran{at} on {counts} images{fitted}{listed}.{how}"


def _written(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_written, value))
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value) or "none"


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
