"""Runs a command: checks its input, executes its tasks, and writes the report."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from time import monotonic

import torch

from brittle.analysis.analyse import Analysis, analyse
from brittle.config.settings import Settings
from brittle.core.errors import BrittleError
from brittle.core.generators import randomness_restored
from brittle.engine.device import choose_device, describe_device, true_fp32
from brittle.report.page import write_report
from brittle.runner.blocks import Blocks
from brittle.runner.budget import Budget
from brittle.runner.cache import ModelCache
from brittle.runner.dispatch import Dispatcher, Pool
from brittle.runner.larger_radii import until_a_model_falls
from brittle.runner.local import run_locally
from brittle.runner.pictures import save_pictures
from brittle.runner.preflight.prepare import plan, prepare, register
from brittle.runner.preflight.until_decided import check_until_decided
from brittle.runner.processes import ProcessPool
from brittle.runner.progress import Display
from brittle.runner.schedule import Schedule
from brittle.runner.stopping import images_to_check, note_look, run_in_blocks
from brittle.store.files import MemoryFiles, locked
from brittle.store.run import RunStore
from brittle.studies.context import RunContext
from brittle.studies.measurement import Measurement


def run_comparison(
    settings: Settings, progress: bool, report: bool = True, started: float | None = None
) -> Analysis:
    """`started` is when --time began to count, on the monotonic clock, if that was before now."""
    started = monotonic() if started is None else started
    if settings.export and not settings.out:
        raise BrittleError("Exported examples need a folder to go to. Give out= as well.")
    folder = locked(settings.out.expanduser()) if settings.out else nullcontext(MemoryFiles())
    generators = randomness_restored(torch.device("cpu"))  # libraries draw too, as Rich does
    with generators, folder as files, Display(progress) as display, _old_objects_frozen():
        store = RunStore(files, str(settings.out or "this run"))
        writes = bool(settings.out and report)
        budget = Budget(settings.time, started, writes) if settings.time else None
        context, measurements = execute(settings, store, display, budget)
        analysis = analyse(store)
        if context.keeps_pictures:
            save_pictures(analysis, context, measurements)
        if writes:
            display.status("Writing the report")
            write_report(analysis, store)
    return analysis


@contextmanager
def _old_objects_frozen() -> Iterator[None]:
    """Spare each full garbage collection the imported libraries' objects, which take it 0.4 s."""
    if gc.get_freeze_count():  # the caller has seen to that, and it isn't ours to undo
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def execute(
    settings: Settings, store: RunStore, display: Display, budget: Budget | None = None
) -> tuple[RunContext, list[Measurement]]:
    planned, limit = plan(settings, store), settings.limit
    check_until_decided(settings, planned, store)
    if settings.in_blocks:
        settings = settings.model_copy(update={"limit": images_to_check(settings, planned, store)})
    device, cache, workers = choose_device(settings.device), ModelCache(settings.models), None
    if settings.distributed:
        display.status("Starting the workers")
        workers = Dispatcher(_pool(settings), settings, cache)
    run = workers.run if workers else partial(run_locally, cache=cache, device=device)
    with cache, workers or nullcontext(), true_fp32(device), randomness_restored(device):
        context, measurements, selection = prepare(settings, planned, cache, device, store, display)
        context.hardware = workers.hardware() if workers else describe_device(device)
        context.on_gpus = workers.pool.on_gpus if workers else device.type != "cpu"
        context.workers = workers.pool.size if workers else 1
        if settings.in_blocks:
            blocks = Blocks(context, measurements, selection, limit, cache, device, display, run)
            run_in_blocks(blocks, budget)
            return blocks.checked, blocks.measurements
        manifest = register(context, measurements, selection)
        for schedule in until_a_model_falls(Schedule(context, measurements, manifest, display)):
            run(schedule)
        note_look(manifest, measurements, context)
    return context, measurements


def _pool(settings: Settings) -> Pool:
    if settings.cluster:
        from brittle.runner.cluster import RayPool  # imports Ray

        return RayPool(settings.cluster, settings.workers, settings.device)
    return ProcessPool(settings.workers or 1, settings.device)
