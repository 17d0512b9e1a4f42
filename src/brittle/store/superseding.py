"""Sets aside a measurement's results that this release can't continue."""

from collections.abc import Collection, Mapping
from itertools import count

from pydantic import BaseModel

from brittle.core.naming import file_stem
from brittle.store.manifest import Manifest, MeasurementEntry
from brittle.store.run import RunStore

ENTRY_FILE = "measurement.json"


def supersede(store: RunStore, old: MeasurementEntry) -> None:
    """Move the measurement's files to a folder in superseded/, which keeps the run's layout.

    After a kill, calling this again finishes the move.
    """
    _move(store, _files_of(store, old), f"{old.key}-revision-{old.revision}", ENTRY_FILE, old)


def supersede_model(store: RunStore, manifest: Manifest, model: str) -> None:
    """Do the same with all of one model's files, and take it out of the manifest's measurements."""
    # A stem ends in a digest of the name, so it is in no other model's file names.
    names = [
        name
        for folder in (
            "records",
            "examples",
            "adversarial",
            "searches",
            "perturbations",
            "pictures",
        )
        for name in store.files.list(folder, deep=True)
        if file_stem(model) in name
    ]
    _move(store, names, file_stem(model), "run.json", manifest)
    manifest.measurements = without(manifest.measurements, [model])


def without(
    measurements: Mapping[str, MeasurementEntry], models: Collection[str]
) -> dict[str, MeasurementEntry]:
    """Take these models out of the measurements, and return those that have others."""
    for entry in measurements.values():
        for model in models:
            entry.images.pop(model, None)
            entry.raised_efforts.pop(model, None)
    return {key: entry for key, entry in measurements.items() if entry.images}


def _move(store: RunStore, names: list[str], title: str, entry_file: str, entry: BaseModel) -> None:
    if not names:
        return
    files, first = store.files, f"superseded/{title}"
    folders = (f"{first}-{number}" if number > 1 else first for number in count(1))
    folder = next(f for f in folders if not any(files.has(f"{f}/{name}") for name in names))
    if not files.has(f"{folder}/{entry_file}"):
        files.write(f"{folder}/{entry_file}", entry.model_dump_json(indent=2).encode())
    for name in names:
        files.move(name, f"{folder}/{name}")


def _files_of(store: RunStore, entry: MeasurementEntry) -> list[str]:
    """The records come first, so that a kill leaves none without the files that it needs."""
    stems = [file_stem(model) for model in entry.images]
    starts = [f"records/{entry.key}-{stem}-" for stem in stems]
    starts += [f"examples/{stem}-{entry.study}-{entry.norm}-" for stem in stems]
    listed = store.files.list("records") + store.files.list("examples")
    names = [name for name in listed if name.startswith(tuple(starts))]
    folders = [f"adversarial/{entry.key}", f"searches/{entry.key}", f"pictures/{entry.key}"]
    if entry.kind in ("transfer", "universal"):
        folders.append(f"perturbations/{entry.kind}")
    return names + [name for folder in folders for name in store.files.list(folder, deep=True)]
