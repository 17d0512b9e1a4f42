"""Describes a command for run.json."""

import os
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from platform import python_version

from brittle.core.columns import CLASS_COLUMNS, column_named
from brittle.core.paths import without_folders
from brittle.runner.preflight.images import Selection
from brittle.runner.preflight.space import (
    stated_settings,
)
from brittle.store.manifest import DataEntry, Invocation, Manifest, Note
from brittle.studies.context import RunContext
from brittle.studies.measurement import Measurement

LIBRARIES = ("brittle", "torch", "torchvision", "timm", "transformers", "pillow", "numpy", "scipy")


def new_manifest(
    context: RunContext, measurements: list[Measurement], selection: Selection
) -> Manifest:
    source, space, survey = context.reader.source, context.reader.space, selection.survey
    notes = list(source.notes)
    if len(survey.sizes) == 1 and max(size := min(survey.sizes)) < max(space.shape[1:]):
        own = "x".join(map(str, dict.fromkeys(size)))
        notes.append(
            f"The images are {size[0]} × {size[1]} and were enlarged to {space.shape[1]} × "
            f"{space.shape[2]}, where the radii are measured. --size {own} keeps their size."
        )
    data = DataEntry(
        name=Path(source.name).resolve().name if os.path.exists(source.name) else source.name,
        kind=source.kind,
        labelled=source.labelled,
        shape=space.shape,
        crop=space.crop,
        resize=space.resize,
        decoding=space.decoding,
        stated=stated_settings(context),
        restricted=context.settings.restrict_classes,
        fingerprint=selection.fingerprint(),
        available=len(source.items),
        bit_depth=selection.bit_depth,
        label_column=source.label_column,
        skipped=survey.unreadable,
        notes=[Note(text=text) for text in notes],
    )
    workers = f"{context.workers} workers, on " if context.settings.distributed else ""
    invocation = Invocation(
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        hardware=workers + context.hardware,
        versions={"python": python_version(), **{name: version(name) for name in LIBRARIES}},
    )
    before = context.store.manifest()
    manifest = Manifest(
        seed=context.settings.seed,
        data=data,
        models={name: model.entry for name, model in context.models.items()},
        measurements={m.description.key: m.entry(context) for m in measurements},
        auto_eps=context.auto_eps,
        by=sliced_by(context),
        pictures=not context.settings.no_pictures and (before is None or before.pictures),
        invocations=[invocation],
    )
    return _without_folders(manifest, context.settings.files)


def _without_folders(manifest: Manifest, files: list[Path]) -> Manifest:
    """Take the user's folders out of the entries' texts. The run holds the same entries."""
    texts = {"notes", "skipped", "origin", "surrogate", "remedies", "normalised_by", "method"}
    for entry in (manifest.data, *manifest.models.values(), *manifest.measurements.values()):
        values = entry.model_dump()
        short = without_folders({key: values[key] for key in texts & values.keys()}, files)
        checked = entry.model_validate(values | short)
        for key in short:
            setattr(entry, key, getattr(checked, key))
    return manifest


def sliced_by(context: RunContext) -> list[str]:
    """The columns that --by names, as the data spells them."""
    source = context.reader.source
    columns = [] if source.columns is None else list(source.columns)
    classes = [*CLASS_COLUMNS, source.label_column] if source.labelled else []
    known = list(dict.fromkeys(filter(None, [*columns, *classes])))
    hint = (
        "" if columns else "Only a label sheet, a parquet file or a DataFrame has further columns."
    )
    named = [column_named(name, known, hint) for name in context.settings.by]
    free = next((name for name in CLASS_COLUMNS if name not in columns), "")
    return list(dict.fromkeys(name if name in columns else free for name in named))
