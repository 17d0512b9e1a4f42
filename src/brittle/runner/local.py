"""Runs tasks in this process, with one model on the device at a time."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

import torch

from brittle.data.stream import PixelReader, ReadAhead
from brittle.runner.cache import ModelCache
from brittle.runner.memory import fits, set_up
from brittle.runner.schedule import Schedule, Scheduled
from brittle.studies.task import LoadedModel, Task


def run_locally(schedule: Schedule, cache: ModelCache, device: torch.device) -> None:
    context, work, loaded = schedule.context, schedule.remaining(), None
    while work:
        scheduled = work.pop(0)
        model, reader = scheduled.task.model, context.reader
        if loaded is None or loaded.module.name != model:
            loaded = None  # before the next model loads
            size, remedies = context.models[model].entry.batch_size, context.models[model].remedies
            loaded = set_up(cache.get(model), reader.space.shape, device, size, remedies)
        finished = fits(partial(_run, schedule, scheduled, loaded), loaded)
        schedule.note(model, loaded.tuning, loaded.batch_size)
        if not finished:
            schedule.display.status(f"Out of memory: going on with batches of {loaded.batch_size}")
            work = schedule.remaining()  # without the images that were saved


def _run(schedule: Schedule, scheduled: Scheduled, loaded: LoadedModel) -> None:
    reader = scheduled.measurement.reader(schedule.context)
    with with_pixels(schedule.load(*scheduled), reader, loaded) as task:
        schedule.save(scheduled.measurement, task, task.run(loaded, task))


@contextmanager
def with_pixels(task: Task, reader: PixelReader, loaded: LoadedModel) -> Iterator[Task]:
    """Let the task read its images, in the background unless the model needs the CPU itself."""
    with closing(ReadAhead(reader, task.items, 2 * loaded.batch_size)) as ahead:
        yield replace(task, read=reader if loaded.device.type == "cpu" else ahead)
