"""A paragraph for a paper's methods section, which states what was run."""

from typing import Any

from brittle.radii import format_radius
from brittle.report.analysis import Analysis
from brittle.store.manifest import MeasurementEntry

UNSAID = ("norm", "eps", "export", "revision")


def methods(analysis: Analysis) -> str:
    run, data = analysis.manifest, analysis.manifest.data
    versions = dict.fromkeys(
        "{brittle}, torch {torch}".format(**c.versions) for c in run.invocations
    )
    models = [
        f"{name} ({model.origin}; mean {_written(model.mean)}; std {_written(model.std)})"
        for name, model in run.models.items()
    ]
    sentences = [
        f"We evaluated {_listed(models)} with Brittle ({'; '.join(versions)}) on "
        f"{len(analysis.images)} of the {data.available} images of {data.name} (seed {run.seed}).",
        f"Every model saw the same pixels, in [0, 1] at {data.shape[1]} × {data.shape[2]}, "
        "and radii were measured there, before normalisation.",
        *["Each model's clean prediction stood in for a label."] * (not data.labelled),
        *(_study(entry) for entry in run.measurements.values() if entry.kind != "clean"),
        *(
            f"Gradient searches on {name} ran in {', and in '.join(model.modes_used)}."
            for name, model in run.models.items()
            if set(model.modes_used) - {"fp32"}
        ),
        "Every result was judged by the unchanged model in fp32.",
        *["An image counts as robust only if no attack broke it."] * bool(analysis.headlines),
        "Accuracies have 95% Wilson intervals.",
        *["Models were compared by exact paired sign-flip tests, with Holm's correction."]
        * (len(models) > 1),
        *(f"Caution: {note}" for note in analysis.notes if note.model),
    ]
    return " ".join(sentences)


def _settings(entry: MeasurementEntry) -> str:
    return "; ".join(f"{k} = {_written(v)}" for k, v in entry.settings.items() if k not in UNSAID)


def _study(entry: MeasurementEntry) -> str:
    radii = _listed([format_radius(radius, entry.norm) for radius in entry.radii])
    at = f" at {radii}" if radii and entry.kind != "distance" else ""
    stages = f", with the stages {_listed(list(entry.attacks))}" if len(entry.attacks) > 1 else ""
    counts = _listed([str(count) for count in sorted(set(entry.images.values()))])
    return f"{entry.heading} ran{at} on {counts} images{stages} ({_settings(entry)})."


def _written(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_written, value))
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value) or "none"


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
