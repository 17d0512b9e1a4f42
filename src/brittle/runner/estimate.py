"""A dry run: checks a command, and times a sample of its work in memory.

Searches stop early, so a count of passes says little about their time. The run's order of images
is a seeded shuffle, so each study's first images are a fair sample of the rest.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib import import_module
from math import inf
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

from brittle.analysis.analyse import analyse
from brittle.analysis.notes import merged, remedies
from brittle.config.settings import Settings
from brittle.core.radii import NORMS
from brittle.data.source import Item
from brittle.engine.device import choose_device, describe_device, true_fp32
from brittle.report.page import run_context, write_report
from brittle.report.rendering import render
from brittle.runner.cache import ModelCache
from brittle.runner.forecast import Estimate, Work
from brittle.runner.local import with_pixels
from brittle.runner.memory import retry_until_it_fits, set_up
from brittle.runner.preflight.prepare import plan, prepare, register
from brittle.runner.preflight.until_decided import check_until_decided
from brittle.runner.progress import Display
from brittle.runner.schedule import Schedule, Scheduled
from brittle.store.files import OverlayFiles
from brittle.store.run import RunStore
from brittle.studies.context import RunContext
from brittle.studies.measurement import Measurement
from brittle.studies.task import LoadedModel, Phase, Task

SHARE = 0.1  # of a study's time on a model goes to its sample,
LEAST, MOST = 2, 20  # but within these many seconds
LEAST_ADAPTIVE = 10  # one image in a hundred takes much of its time, and a small sample has none
CUT_OFF = 60  # seconds; one image of a long search can take hours
FIRST_IMAGES = 4
LARGE_SAMPLE = 100  # images; the slowest of so many is an outlier
TABLES_MADE = 3  # times: for the page, the CSV files and the terminal

Skipped = dict[tuple[str, Phase], set[Item]]  # by model and phase, the images not sampled


class Timing(NamedTuple):
    seconds: float
    unfinished: int  # the images that the cut-off left
    alone: float  # the seconds for which the last image ran by itself


def estimate(settings: Settings, out: Path, progress: bool) -> Estimate:
    """Estimate the time that one process would take for the work that `out` lacks."""
    started = perf_counter()
    store = RunStore(OverlayFiles(out.expanduser()), str(out))
    planned = plan(settings, store)
    check_until_decided(settings, planned, store)
    device, cache = choose_device(settings.device), ModelCache(settings.models)
    if settings.cluster:
        import_module("brittle.runner.cluster")  # which refuses if Ray is missing
    settings = settings.model_copy(update={"out": out, "workers": None, "cluster": None})
    with cache, Display(progress) as display, true_fp32(device):
        context, measurements, selection = prepare(settings, planned, cache, device, store, display)
        context.hardware, context.on_gpus = describe_device(device), device.type != "cpu"
        manifest = register(context, measurements, selection)
        left = Schedule(context, measurements, manifest, Display(False)).remaining()
        work, sampling = [], 0.0
        skipped: Skipped = defaultdict(set)
        for name, studies in _by_model_and_study(left).items():
            reader, size = context.reader, context.models[name].entry.batch_size
            loaded = set_up(
                cache.get(name), reader.space.shape, device, size, context.models[name].remedies
            )
            ready = perf_counter()
            for scheduled in studies.values():
                display.status(f"Timing {scheduled[0].task.cost.title}")
                work.append(_work(scheduled, context, loaded, skipped))
            sampling += perf_counter() - ready
            del loaded  # before the next model loads
        display.status("Timing the report")
        write_report(analyse(store), store)
    # The analysis's own notes would be of the sample, not of the run.
    notes = [*manifest.data.notes, *(n for m in context.models.values() for n in m.entry.notes)]
    remarks = [f"Note: {note}" for note in (*merged(notes), *remedies(manifest))]
    return Estimate(work, context.hardware, remarks, overhead=perf_counter() - started - sampling)


def counted_seconds(
    measurement: Measurement, images: int, seconds_a_pass: Mapping[str, float]
) -> float:
    """A measurement's time on these models by its count of passes, where no sample can be timed."""
    return measurement.total_passes(images, len(seconds_a_pass)) * sum(seconds_a_pass.values())


def seconds_to_report(store: RunStore, writes: bool) -> float:
    """About how long the run's analysis takes, with its report if it `writes` one."""
    started = perf_counter()
    analysis = analyse(store)
    sections = run_context(analysis)["sections"] if writes else []
    tables = perf_counter() - started
    drawings = [drawing for section in sections for drawing in section.drawings.values()]
    if not drawings:
        return tables
    render(drawings[-1])
    return TABLES_MADE * tables + len(drawings) * (perf_counter() - started - tables)


def _by_model_and_study(left: Sequence[Scheduled]) -> dict[str, dict[object, list[Scheduled]]]:
    grouped: dict[str, dict[object, list[Scheduled]]] = defaultdict(lambda: defaultdict(list))
    for each in left:
        task = each.task
        grouped[task.model][task.description.key, task.cost.title, *task.epsilons].append(each)
    return grouped


def _work(
    scheduled: Sequence[Scheduled], context: RunContext, loaded: LoadedModel, skipped: Skipped
) -> Work:
    measurement, first = scheduled[0]
    tasks, phase = [task for _, task in scheduled], first.phase
    count = sum(task.cost.total for task in tasks)
    norm = first.description.norm
    title = f"{first.cost.title} ({NORMS[norm].title})" if norm else first.cost.title
    counted = Work(title, count, first.cost.unit, count * _counted(context, first))
    if phase is Phase.PRECISION:  # later searches use the precision that it chooses
        seconds = _time(measurement, first, context, loaded).seconds
        return counted._replace(seconds=seconds, timed=count)
    if phase is Phase.TRANSFER or counted.unit != "images":  # a fixed number of passes
        return counted

    # Sample only the images that have their inputs: earlier results, or another model's pixels.
    unready = set() if phase is Phase.CLEAN else set(skipped[first.model, Phase.CLEAN])
    if phase is Phase.REFINE:
        unready |= skipped[first.model, Phase.ATTACK]
    elif phase is Phase.PROVE:
        unready |= skipped[first.model, Phase.REFINE]
    elif phase is Phase.SHARED:
        unready.update(*(skipped[model, phase] for model in context.models))
    ready = [replace(task, items=[i for i in task.items if i not in unready]) for task in tasks]
    work, sampled = _sample(counted, measurement, ready, context, loaded)
    skipped[first.model, phase] |= {item for task in tasks for item in task.items} - sampled
    return work


def _sample(
    counted: Work,
    measurement: Measurement,
    tasks: Sequence[Task],
    context: RunContext,
    loaded: LoadedModel,
) -> tuple[Work, set[Item]]:
    """Run ever larger parts of the tasks, and return the estimate with the images that ran."""
    work, each = counted._replace(rough=True), _counted(context, tasks[0])
    least = LEAST_ADAPTIVE if measurement.description.adaptive else LEAST
    sampled: set[Item] = set()
    sizes: list[int] = []
    times: list[float] = []
    waits: list[float] = []
    for task in _doubling(tasks, max(FIRST_IMAGES, int(_budget(counted, least) / 4 / each))):
        seconds, unfinished, alone = _time(measurement, task, context, loaded)
        sampled.update(task.items)
        sizes.append(len(task.items))
        times.append(seconds + unfinished * each)
        waits.append(alone)
        warm = 1 if sum(sizes[1:]) >= sizes[0] else 0  # the first part pays for the search copy
        # A task's slowest images share their batches, so the wait for them comes once a task.
        wait = max(waits[warm:]) if len(sampled) >= LARGE_SAMPLE else 0
        rest = (work.total - len(sampled)) * (sum(times[warm:]) - wait) / sum(sizes[warm:])
        rest += wait * sum(not sampled.intersection(other.items) for other in tasks)
        work = work._replace(seconds=sum(times) + rest, timed=len(sampled), rough=unfinished > 0)
        if sum(times) >= _budget(work, least):
            break
    return work, sampled


def _budget(work: Work, least: float) -> float:
    return min(max(least, SHARE * work.seconds), MOST)


def _doubling(tasks: Sequence[Task], size: int) -> Iterator[Task]:
    for task in tasks:
        items = task.items
        while items:
            yield replace(task, items=items[:size])
            items, size = items[size:], 2 * size


def _counted(context: RunContext, task: Task) -> float:
    """The seconds of one image or step, by its count of passes."""
    return task.cost.passes * context.models[task.model].seconds_a_pass


def _time(measurement: Measurement, task: Task, context: RunContext, loaded: LoadedModel) -> Timing:
    return retry_until_it_fits(partial(_time_once, measurement, task, context, loaded), loaded)


def _time_once(
    measurement: Measurement, task: Task, context: RunContext, loaded: LoadedModel
) -> Timing:
    started, unfinished, alone_from = perf_counter(), len(task.items), inf
    limit = inf if task.phase is Phase.CLEAN else CUT_OFF  # every other study needs clean records
    task = measurement.load(context, task)
    with (
        with_pixels(task, measurement.reader(context), loaded) as task,
        closing(measurement.save(context, task, task.run(loaded, task))) as progress,
    ):
        for finished in progress:
            unfinished -= finished
            if finished and unfinished == 1:
                alone_from = perf_counter()
            if perf_counter() - started > limit:
                break
    ended = perf_counter()
    return Timing(ended - started, unfinished, max(0, ended - alone_from))
