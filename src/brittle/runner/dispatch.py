"""Hands tasks to workers. Only the driver reads the data and writes the run folder."""

import logging
import os
import sys
from abc import ABC, abstractmethod
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass
from importlib.metadata import version
from itertools import groupby
from math import inf
from tempfile import TemporaryFile
from typing import IO, Any, Self

import cloudpickle
import torch

from brittle.config.settings import Settings
from brittle.core.errors import BrittleError, gist
from brittle.core.libraries import is_library
from brittle.data.stream import ReadAhead
from brittle.engine.device import default_batch_size
from brittle.models.copying import TOLERANCE, answers, difference
from brittle.runner.cache import ModelCache
from brittle.runner.memory import probe_pixels
from brittle.runner.schedule import OutOfTime, Schedule, Scheduled
from brittle.runner.worker import SentModel
from brittle.store.run import SHARD
from brittle.studies.context import RunContext
from brittle.studies.task import Task

logger = logging.getLogger(__name__)

ATTEMPTS = 3
BATCHES_A_TASK = 4
START_WITHIN = 300  # seconds


class Pool(ABC):
    """Processes that each hold a `Worker`. They are numbered from 0, up to `size`."""

    size: int
    on_gpus: bool

    @abstractmethod
    def start(self, worker: int) -> None: ...

    @abstractmethod
    def stop(self, worker: int) -> None: ...

    @abstractmethod
    def call(self, worker: int, method: str, *arguments: Any) -> Future[Any]:
        """Call a method of the `Worker`, without waiting for it."""

    @abstractmethod
    def is_loss(self, error: BaseException) -> bool:
        """Whether a call failed because its process is gone, and not because its code raised."""

    @abstractmethod
    def close(self) -> None:
        """Stop every worker."""


@dataclass(eq=False)
class PendingTask:
    """A task that is queued or running on a worker."""

    scheduled: Scheduled
    loaded: Task | None = None
    attempts: int = 0


class Dispatcher:
    """The scheduling loop, which is the same for local processes and for a cluster."""

    def __init__(self, pool: Pool, settings: Settings, cache: ModelCache) -> None:
        self.pool, self.settings, self.cache = pool, settings, cache
        self.starting: dict[Future[Any], int] = {}
        self.idle: list[int] = []
        self.busy: dict[Future[Any], tuple[int, PendingTask]] = {}
        self.holds: dict[int, str] = {}  # each worker's model
        self.pickled: dict[str, IO[bytes]] = {}  # in files, since all the models may not fit
        self.answers: dict[str, Any] = {}  # against which a worker checks its copy
        self.devices: dict[str, None] = {}

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.callback(self.pool.close)
            for worker in range(self.pool.size):
                self._start(worker)
            self.leaving = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.leaving.close()

    def hardware(self) -> str:
        while not self.idle:
            self._wait()
        return ", ".join(self.devices)

    def run(self, schedule: Schedule) -> None:
        try:
            self._run(schedule)
        except OutOfTime:
            while self.busy:  # a task can't be called back, so its worker is replaced
                _, (worker, _) = self.busy.popitem()
                self.pool.stop(worker)
                self._start(worker)
            raise

    def _run(self, schedule: Schedule) -> None:
        context, device = schedule.context, torch.device("cuda" if self.pool.on_gpus else "cpu")
        batch = self.settings.batch_size or default_batch_size(device, context.reader.space.shape)
        context.task_size = min(BATCHES_A_TASK * batch, SHARD)  # its pixels travel with it
        work = sorted(schedule.remaining(), key=lambda scheduled: scheduled.task.phase)
        for _, phase in groupby(work, lambda scheduled: scheduled.task.phase):
            queue = [PendingTask(scheduled) for scheduled in phase]
            while queue or self.busy:
                while self.idle and (pending := self._next(queue)):
                    pending.loaded = schedule.load(*pending.scheduled)
                    self._send(pending, pending.loaded, context)
                pending, result = self._wait(schedule.seconds_left())
                if pending and pending.loaded and result:
                    schedule.save(pending.scheduled.measurement, pending.loaded, result.outputs)
                    schedule.note(pending.loaded.model, result.search, result.batch_size)
                elif pending:
                    queue.insert(0, pending)

    def _start(self, worker: int) -> None:
        self.pool.start(worker)
        self.holds[worker] = ""
        self._greet(worker)

    def _greet(self, worker: int) -> None:
        """Ask the worker to describe itself. It gets no task until it has."""
        self.starting[self.pool.call(worker, "describe")] = worker

    def _next(self, queue: list[PendingTask]) -> PendingTask | None:
        """Take a task that may start, if possible for a model that an idle worker already holds."""
        held = {self.holds[worker] for worker in self.idle}
        running = {pending.scheduled.task.chain for _, pending in self.busy.values()} - {""}
        free = (pending for pending in queue if pending.scheduled.task.chain not in running)
        if chosen := max(free, key=lambda p: p.scheduled.task.model in held, default=None):
            queue.remove(chosen)
        return chosen

    def _send(self, pending: PendingTask, task: Task, context: RunContext) -> None:
        items = list(dict.fromkeys([*task.items, *task.starting_items]))
        reader = pending.scheduled.measurement.reader(context)
        with closing(ReadAhead(reader, items, len(items))) as read:
            pixels = {item: its.numpy() for item, its in zip(items, read(items), strict=True)}
        worker = max(self.idle, key=lambda worker: self.holds[worker] == task.model)
        model = None if self.holds[worker] == task.model else self._model(task.model, context)
        sent = self.pool.call(worker, "run", model, _pickle(task), pixels)
        self.idle.remove(worker)
        self.busy[sent], self.holds[worker] = (worker, pending), task.model
        pending.attempts += 1

    def _model(self, name: str, context: RunContext) -> SentModel:
        shape = context.reader.space.shape
        if name not in self.pickled:
            self.pickled[name] = self.leaving.enter_context(TemporaryFile())  # noqa: SIM115
            model = self.cache.get(name).cpu()
            self.pickled[name].write(_pickle(model))
            probe = probe_pixels(shape, torch.device("cpu"))
            first, second = (answers(model, probe) for _ in range(2))
            self.answers[name] = first.numpy() if difference(first, second) < TOLERANCE else None
        file = self.pickled[name]
        file.seek(0)
        return SentModel(
            file.read(),
            self.answers[name],
            shape,
            self.settings.batch_size,
            context.models[name].remedies,
        )

    def _wait(self, at_most: float = inf) -> tuple[PendingTask | None, Any]:
        """Wait for a worker to start, finish or be lost. A lost one's task has no result."""
        timeout = min(at_most, inf if self.busy else START_WITHIN)
        calls = [*self.busy, *self.starting]
        ready, _ = wait(calls, None if timeout == inf else timeout, FIRST_COMPLETED)
        if not ready and timeout == at_most:
            raise OutOfTime
        if not ready:
            raise BrittleError("No worker has started. Is other work holding the machines?")
        call = ready.pop()
        worker, pending = self.busy.pop(call, None) or (self.starting.pop(call), None)
        if (error := call.exception()) and self.pool.is_loss(error):
            self._replace(worker, pending, error)
            return pending, None
        answer = call.result()
        if isinstance(answer, BrittleError):
            raise answer
        if pending is None:
            if answer[0] != version("brittle"):
                raise BrittleError(f"A worker has Brittle {answer[0]}, not {version('brittle')}.")
            self.devices[answer[1]] = None
        self.idle.append(worker)
        return pending, answer

    def _replace(self, worker: int, pending: PendingTask | None, error: BaseException) -> None:
        self.pool.stop(worker)
        logger.info("A worker was lost. %s", gist(error))
        if pending and pending.attempts < ATTEMPTS:
            # Its whole node may be gone, so the idle workers answer again before they get work.
            while self.idle:
                self._greet(self.idle.pop())
            self._start(worker)
        elif pending or not (self.idle or self.busy or self.starting):
            title = pending.scheduled.task.cost.title if pending else ""
            doing = f"{ATTEMPTS} times in: {title}" if pending else "as it started"
            raise BrittleError(
                f"A worker was lost {doing}. What was finished is saved. {gist(error)}"
            ) from error


def _pickle(value: Any) -> bytes:
    """Pickle with the user's own code inside, since a worker may not find those files."""
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__") or ""
            if os.path.isabs(file) and not is_library(name) and module.__name__ == name:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return bytes(cloudpickle.dumps(value))
        except Exception as error:
            raise BrittleError(
                f"A model or an attack can't be sent to the workers. {gist(error)} Run it without "
                "--workers and --cluster."
            ) from error
