"""Sets aside a measurement's results that this release can't continue."""

from itertools import count

from brittle.core.naming import file_stem
from brittle.store.manifest import MeasurementEntry
from brittle.store.run import RunStore

ENTRY_FILE = "measurement.json"


def supersede(store: RunStore, old: MeasurementEntry) -> None:
    """Move the measurement's files to a folder in superseded/, which keeps the run's layout.

    After a kill, calling this again finishes the move.
    """
    files, names = store.files, _files_of(store, old)
    if not names:
        return
    first = f"superseded/{old.key}-revision-{old.revision}"
    folders = (f"{first}-{number}" if number > 1 else first for number in count(1))
    folder = next(f for f in folders if not any(files.has(f"{f}/{name}") for name in names))
    if not files.has(f"{folder}/{ENTRY_FILE}"):
        files.write(f"{folder}/{ENTRY_FILE}", old.model_dump_json(indent=2).encode())
    for name in names:
        files.move(name, f"{folder}/{name}")


def _files_of(store: RunStore, entry: MeasurementEntry) -> list[str]:
    """The records come first, so that a kill leaves none without the files that it needs."""
    stems = [file_stem(model) for model in entry.images]
    starts = [f"records/{entry.key}-{stem}-" for stem in stems]
    starts += [f"examples/{stem}-{entry.study}-{entry.norm}-" for stem in stems]
    listed = store.files.list("records") + store.files.list("examples")
    names = [name for name in listed if name.startswith(tuple(starts))]
    folders = [f"adversarial/{entry.key}", f"searches/{entry.key}"]
    if entry.kind in ("transfer", "universal"):
        folders.append(f"perturbations/{entry.kind}")
    return names + [name for folder in folders for name in store.files.list(folder, deep=True)]
