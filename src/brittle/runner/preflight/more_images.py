"""Checks the further images of a run that grows in blocks, as a resumed run would check them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from brittle.data.stream import PixelReader
from brittle.runner.cache import ModelCache
from brittle.runner.memory import retry_until_it_fits, set_up
from brittle.runner.preflight.images import Selection, select_images
from brittle.runner.preflight.models import try_clean
from brittle.runner.preflight.readings import TRIAL_IMAGES
from brittle.runner.preflight.shifts import open_shift
from brittle.runner.preflight.space import stored_space
from brittle.store.run import SHARD
from brittle.studies.context import RunContext
from brittle.studies.measurement import Measurement
from brittle.studies.shifts import Shifted

AHEAD = 4  # times the images needed, so that the models' labels and readings are seldom tried


def check_more_images(
    before: RunContext,
    measurements: Sequence[Measurement],
    count: int,
    limit: int | None,
    cache: ModelCache,
    device: torch.device,
) -> tuple[RunContext, Selection]:
    """The run with at least `count` images. `limit` is the command's own."""
    store, source, manifest = before.store, before.reader.source, before.store.manifest()
    assert manifest is not None, "The run's first block has been registered."
    undertried = [
        name
        for name, model in before.models.items()
        if len(before.items)
        < min(SHARD if model.labels.assumed else TRIAL_IMAGES, len(source.items))
    ]
    if undertried:
        count = max(count, min(AHEAD * count, SHARD, limit or SHARD))
    settings = before.settings.model_copy(update={"limit": count})
    selection = select_images(source, settings, store)
    space = stored_space(settings, source, selection.survey, manifest.data, store.name)
    reader = PixelReader(
        source, space, before.reader.digests | selection.survey.digests, selection.survey
    )
    context = replace(before, settings=settings, reader=reader, items=selection.items)
    for shift in (each.description for each in measurements if isinstance(each, Shifted)):
        images, its = open_shift(shift.condition, shift.key, context, selection.bit_depth)
        context.shifts[shift.key], selection.shifts[shift.key] = images, its.entries
    for measurement in measurements:
        measurement.validate(context)
        measurement.check_models(context)
    for name in undertried:
        model = context.models[name]
        loaded = set_up(
            cache.get(name), space.shape, device, model.entry.batch_size, model.remedies
        )
        retry_until_it_fits(partial(try_clean, loaded, context, measurements[0]), loaded)
        model.entry.notes = list({note.text: note for note in model.entry.notes}.values())
        del loaded  # before the next model loads
    return context, selection
