"""What a reader should know about a run's data and its completeness."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import pandas as pd

from brittle.analysis.curves import Curve
from brittle.analysis.duplicates import Duplicates
from brittle.analysis.grids import OVERALL, Grid, family
from brittle.analysis.records import Records
from brittle.core.errors import some_of
from brittle.core.naming import FILES_ARE
from brittle.core.radii import format_radius
from brittle.core.records import RELEASED, Status
from brittle.store.manifest import Manifest, MeasurementEntry, Note

FEW_IMAGES = 30
FEW_IN_A_CLASS = 20


def merged(notes: Iterable[Note]) -> list[Note]:
    """Join the notes that say the same of several models."""
    alike = defaultdict(list)
    for note in notes:
        alike[note.text, bool(note.model)].append(note)
    return [
        first.model_copy(
            update={"model": ", ".join(dict.fromkeys(n.model for n in [first, *rest]))}
        )
        for first, *rest in alike.values()
    ]


def data_notes(manifest: Manifest, count: int) -> Iterator[str]:
    data = manifest.data
    if data.kind == "sample":
        yield (
            f"This is the built-in sample, and {count} photographs are too few to rank models. "
            "For real data, run: brittle compare MODEL MODEL --data neurips2017 --limit 100"
        )
    elif count < FEW_IMAGES:
        yield f"With so few images ({count}), only a very large difference can show."
    if not data.labelled:
        yield (
            "The images have no labels, so each model's clean prediction stands in. Accuracy here "
            "is the share of images on which a model keeps its own answer."
        )


def unreadable(manifest: Manifest) -> Iterator[Note]:
    if skipped := list(manifest.data.skipped):
        text = f"Images were left out for every model as unreadable, {len(skipped)} in all."
        yield Note(text=f"{text}{FILES_ARE}{some_of(skipped)}.")


def class_notes(summary: pd.DataFrame) -> Iterator[Note]:
    rows = summary[summary.metric == "class_accuracy"]
    sizes = rows.groupby("condition").n.min()
    if few := int((sizes < FEW_IN_A_CLASS).sum()):
        text = (
            f"{few} of the {len(sizes)} classes have fewer than {FEW_IN_A_CLASS} images, too few "
            "for a class's accuracy or rank to mean much."
        )
        yield Note(text=text, study=f"classwise-{rows.norm.iloc[0]}")


def shift_notes(grid: Grid, records: Records, own: Duplicates) -> Iterator[Note]:
    """Note the images of a shifted test set that are there twice, or are the run's own too."""
    images, title = records.images(grid.description), grid.description.title
    yield from (Note(text=f"{title}: {note.text}") for note in images.notes())
    if shared := len(images.first.keys() & own.first.keys()):
        yield Note(text=f"{title}: {shared} of its images are among the run's own as well.")


def unequal_images(counts: Collection[int]) -> Iterator[str]:
    if len(counts) > 1:
        yield (
            f"Each figure of the scorecard and the verdict rests on the {min(counts)} images that "
            f"every model has finished in every study. Some studies have {max(counts)}: see their "
            "own tables, or run the others with a larger --limit."
        )


def unequal_draws(manifest: Manifest, attacks: Sequence[Curve]) -> Iterator[str]:
    attacked = {model for curve in attacks for model in curve.models}
    draws = {name: m.draws for name, m in manifest.models.items() if m.draws and name in attacked}
    if fewer := [name for name, count in draws.items() if count < max(draws.values())]:
        yield (
            f"The attacks on {some_of(fewer)} had fewer draws than another model's "
            f"{max(draws.values())}, so they are weaker and rank nothing. Give the random models "
            "the same 'draws'."
        )


def grid_notes(grid: Grid, manifest: Manifest, summary: pd.DataFrame) -> Iterator[str]:
    description, (_, height, width) = grid.description, manifest.data.shape
    yield from description.notes
    if grid.type.has_sources and not description.settings.get("saved"):
        able = {m for m in grid.models if manifest.models[m].access == "gradients"}
        if unable := [model for model in grid.models if model not in able]:
            yield f"{description.title}: with no gradient, {some_of(unable)} can only be a target."
        if any(able - {cell.source for cell in cells} for cells in grid.models.values()):
            yield f"{description.title} lacks some pairs of models. Run them all in one command."
    if description.kind != "corruptions":
        return
    averaged = grid.groups(*grid.models)[OVERALL]
    if extra := dict.fromkeys(family(cell) for cell in grid.cells if cell not in averaged):
        yield (
            "As in ImageNet-C, the overall mean and mCE are over the 15 standard corruptions. "
            f"They leave out {', '.join(extra)}."
        )
    usual_size = 160 <= min(height, width) <= max(height, width) <= 320
    if manifest.data.kind != RELEASED and not usual_size:
        yield (
            f"The corruptions' strengths are made for 224 px, and don't suit {height} × {width} "
            "images: blurs and warps are harsher on smaller ones, and milder on larger ones."
        )
    if description.view["baseline"] and not (summary.metric == "mce").any():
        yield f"There is no mCE: {description.view['baseline']} has no error under some corruption."


def model_notes(
    name: str, manifest: Manifest, done: Mapping[str, Mapping[str, int]], records: Records
) -> Iterator[Note]:
    """Note the results that a model lacks. `done` counts its finished images in each study."""
    missed, faults = [], records.faults
    for key, entry in manifest.measurements.items():
        asked, count = entry.images.get(name, 0), done.get(key, {}).get(name, 0)
        is_spared = entry.kind == "spectrum" or (entry.attacks and manifest.models[name].smoothing)
        if not asked and not is_spared:
            missed.append(entry.heading)
        elif count < asked:
            state = f"is scored on {count} of {asked} images"
            if not count and (radii := _lacking_radii(entry, records.of(entry, name))):
                state = f"is left out at every radius until this model has met {some_of(radii)} too"
            text = (
                f"{entry.heading} is unfinished, and {state}. Run its command again, with all the "
                "models and the largest --limit, to finish it."
            )
            yield Note(text=text, model=name, gap="unfinished")
    if missed:
        text = f"It hasn't met {'; '.join(missed)}, so it can't be set beside the others in all."
        yield Note(text=text, model=name, gap="unmet")
    invalid = faults[(faults.model == name) & (faults.status == Status.INVALID)]
    for study, rows in invalid.groupby("study"):
        text = (
            f"On {rows.image.nunique()} of the images {study} left its radius or the pixel range. "
            "Those results count as neither robust nor fooled, and are left out of n."
        )
        yield Note(text=text, model=name, gap="invalid")


def _lacking_radii(entry: MeasurementEntry, rows: pd.DataFrame) -> list[str]:
    """The radii that were added to a study after a model had met it."""
    lacking = set(entry.epsilons) - set(rows.eps) if len(rows) else set()
    return [format_radius(radius, entry.norm) for radius in sorted(lacking)]


def remedies(manifest: Manifest) -> Iterator[str]:
    """Say for each model what was done about the checks that it didn't pass."""
    for name, model in manifest.models.items():
        if model.smoothing:
            yield (
                f"{name} is smoothed, so its figures are of another classifier than the one given: "
                f"its commonest answer under Gaussian noise of deviation {model.smoothing:g}."
            )
            continue
        if model.remedies:
            *others, last = model.remedies.values()
            listed = f"{', '.join(others)}, and {last}" if others else last
            yield f"For {name}, the search {listed}."
        for check in model.checks:
            if check.remedy and not (check.of_gradient and model.remedies):
                yield f"{name}: {check.measured} {check.remedy}"
        if model.draws:
            yield (
                f"{name} is random, so its accuracy is the expected one, on draws that played no "
                "part in finding or choosing the examples."
            )
