"""Opens the run's shifted test sets, and checks their images as the run's own are checked."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from brittle.config.settings import ShiftSpec
from brittle.core.errors import BrittleError
from brittle.core.records import RELEASED
from brittle.data import open_source
from brittle.data.choices import Choices
from brittle.data.source import Source
from brittle.data.stream import DARK, PixelReader
from brittle.runner.preflight.chance import chance_diagnosis
from brittle.runner.preflight.images import Selection, select_images
from brittle.runner.preflight.readings import TRIAL_IMAGES
from brittle.studies.context import ImageSet, RunContext
from brittle.studies.shifts import Shifted
from brittle.studies.task import LoadedModel

SKIPPED = "Images that can't be read were left out"


def open_shift(
    name: str, key: str, context: RunContext, bit_depth: int | None
) -> tuple[ImageSet, Selection]:
    settings, main, of_run = context.settings, context.reader, Choices.of(context.settings)
    try:
        opened = context.shifts.get(key)  # if the run is growing in blocks
        source = opened.reader.source if opened else _source(settings.shifts[name], of_run)
        if not (source.labelled and main.source.labelled) or main.source.kind == RELEASED:
            raise BrittleError("A fall in accuracy needs labelled, clean images in both sets.")
        if source.kind == RELEASED:
            raise BrittleError(
                "It holds many corrupted copies of each image. Give the folder of one, such as "
                "fog/3, or run it all as --data with --study corruptions."
            )
        at_depth = settings.model_copy(update={"bit_depth": bit_depth})
        selection = select_images(source, at_depth, context.store, key)
        if 0 < selection.survey.brightest <= DARK:
            raise BrittleError("No pixel is above 1/255 of white. Multiply them by 255.")
    except BrittleError as error:
        hint = ""
        if any(f"--{key.replace('_', '-')}" in str(error) for key in vars(Choices())):
            hint = f" A shift takes such a setting beside 'data', in a table [shifts.{name}]."
        raise BrittleError(f"In the shift {name!r}: {error}{hint}") from error.__cause__
    if skipped := len(selection.survey.unreadable):
        source.notes = [note for note in source.notes if not note.startswith(SKIPPED)]
        source.notes.append(f"{SKIPPED}: {skipped} in all.")
    reader = PixelReader(source, main.space, selection.survey.digests)
    return ImageSet(reader, selection.items), selection


def try_shift(shift: Shifted, loaded: LoadedModel, context: RunContext) -> None:
    """Match the set's labels. Bare numbers may count other classes, so try those on the model."""
    name, (reader, items) = loaded.module.name, context.shifts[shift.description.key]
    shift.match_labels(context, name)
    if context.settings.allow_chance or not all(str(x).isdecimal() for x in shift.outputs[name]):
        return
    task = shift.load(context, shift.task(name, items[:TRIAL_IMAGES], read=reader))
    records = [result.records[0] for batch in task.run(loaded, task) for result in batch]
    judged = [record for record in records if record.prediction is not None]
    labels, predictions = [r.label or 0 for r in judged], [r.prediction or 0 for r in judged]
    if judged and chance_diagnosis(labels, predictions, loaded.outputs.classes):
        raise BrittleError(
            f"In the shift {shift.description.condition!r}, {name} is no better than chance. Its "
            "labels are bare numbers, which may count other classes than the run's do. Give them "
            "the classes' names, or pass --allow-chance to go on regardless."
        )


def _source(given: Any, of_run: Choices) -> Source:
    """Open the data with its own settings, or else with the run's columns if it has them."""
    if isinstance(given, Mapping) and "data" in given:
        spec = ShiftSpec.read(given, "shifts.")
        return open_source(spec.data, Choices.of(spec))
    if given is None or (isinstance(given, str) and not given):
        raise BrittleError("It has no data. Write it as NAME=DATA.")
    if (columns := replace(of_run, split=None)) != Choices():
        for choices in (columns, replace(columns, image_column=None, data_layout=None)):
            with suppress(BrittleError):
                return open_source(given, choices)
    return open_source(given)
