"""`--workers`: processes on this machine, which the driver reaches through pipes."""

import os
from concurrent.futures import BrokenExecutor, Future
from functools import cache
from multiprocessing import Pipe
from typing import Any

import torch
from loky import ProcessPoolExecutor

from brittle.core.errors import BrittleError
from brittle.engine.device import usable_gpus
from brittle.runner.dispatch import Pool
from brittle.runner.lifeline import end_with_driver
from brittle.runner.worker import Worker


class ProcessPool(Pool):
    """Each worker has an executor of its own, so that it keeps its model and is lost alone."""

    def __init__(self, size: int, device: str | None) -> None:
        gpus = 0 if device == "cpu" else usable_gpus()
        if 0 < gpus < size:
            raise BrittleError(f"There are {gpus} GPUs, too few for {size} workers.")
        self.size, self.on_gpus = size, gpus > 0
        self.threads = max(1, torch.get_num_threads() // size)
        self.executors: dict[int, ProcessPoolExecutor] = {}
        self.workers_end, self.drivers_end = Pipe(duplex=False)

    def start(self, worker: int) -> None:
        environment = {
            "CUDA_VISIBLE_DEVICES": _card(worker) if self.on_gpus else "",
            "OMP_NUM_THREADS": str(self.threads),
            "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",  # or loky takes a model for a leak, and restarts
        }
        self.executors[worker] = ProcessPoolExecutor(
            1, initializer=end_with_driver, initargs=(self.workers_end,), env=environment
        )

    def stop(self, worker: int) -> None:
        self.executors.pop(worker).shutdown(kill_workers=True)

    def call(self, worker: int, method: str, *arguments: Any) -> Future[Any]:
        call: Future[Any] = Future()
        try:
            call = self.executors[worker].submit(
                _call, self.on_gpus, self.threads, method, arguments
            )
        except BrokenExecutor as error:  # it was lost while it was idle
            call.set_exception(error)
        return call

    def is_loss(self, error: BaseException) -> bool:
        return isinstance(error, BrokenExecutor)

    def close(self) -> None:
        with self.workers_end, self.drivers_end:
            for worker in list(self.executors):
                self.stop(worker)


def _card(worker: int) -> str:
    """The worker's GPU, among those that the driver may use."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[worker].strip() if visible else str(worker)


_worker_of_this_process = cache(Worker)


def _call(on_gpu: bool, threads: int, method: str, arguments: tuple[Any, ...]) -> Any:
    return getattr(_worker_of_this_process(on_gpu, threads), method)(*arguments)
