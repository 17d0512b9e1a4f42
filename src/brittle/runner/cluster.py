"""`--cluster`: workers on a Ray cluster that is running already."""

import logging
import math
import os
import sys
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

from brittle.core.errors import BrittleError, gist
from brittle.runner.dispatch import Pool
from brittle.runner.worker import Worker

# Under `uv run`, Ray sends the cluster the working directory, with any data in it, unless this
# variable is 0 when Ray is imported.
UV_SWITCH = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
TOO_LATE_TO_SWITCH = "ray" in sys.modules and os.environ.get(UV_SWITCH) != "0"
os.environ[UV_SWITCH] = "0"

try:
    import ray
except ImportError:
    raise BrittleError("A cluster needs Ray: pip install ray (the ray extra).") from None


class RayPool(Pool):
    def __init__(self, address: str, size: int | None, device: str | None) -> None:
        self.actors: dict[int, Any] = {}
        with ExitStack() as stack:
            if not ray.is_initialized():
                _connect(address)
                stack.callback(ray.shutdown)
            self._size_up(size, device)
            self.connection = stack.pop_all()

    def _size_up(self, size: int | None, device: str | None) -> None:
        resources = ray.cluster_resources()
        gpus, cores = int(resources.get("GPU", 0)), int(resources.get("CPU", 0))
        self.on_gpus = gpus > 0 and device != "cpu"
        nodes = [int(n["Resources"].get("CPU", 0)) for n in ray.nodes() if n["Alive"]]
        nodes = [count for count in nodes if count]
        self.size = size or (gpus if self.on_gpus else len(nodes))
        room, things = (gpus, "GPUs") if self.on_gpus else (cores, "cores")
        if not 0 < self.size <= room:
            raise BrittleError(f"There are {room} {things}, too few for {self.size or 1} workers.")
        self.threads = max(1, min(nodes, default=1) // math.ceil(self.size / max(1, len(nodes))))

    def start(self, worker: int) -> None:
        needs = {"num_gpus": 1, "num_cpus": 0} if self.on_gpus else {"num_cpus": self.threads}
        self.actors[worker] = ray.remote(Worker).options(**needs).remote(self.on_gpus, self.threads)

    def stop(self, worker: int) -> None:
        ray.kill(self.actors.pop(worker))

    def call(self, worker: int, method: str, *arguments: Any) -> Future[Any]:
        call: Future[Any] = getattr(self.actors[worker], method).remote(*arguments).future()
        return call

    def is_loss(self, error: BaseException) -> bool:
        raised_by_task = isinstance(error, ray.exceptions.RayTaskError)
        return isinstance(error, ray.exceptions.RayError) and not raised_by_task

    def close(self) -> None:
        with self.connection:
            for worker in list(self.actors):
                self.stop(worker)


def _connect(address: str) -> None:
    meant = os.environ.get("RAY_ADDRESS") if address == "auto" else address
    if meant == "local":  # Ray would start a cluster, which contacts cloud providers' addresses
        raise BrittleError(
            "The address 'local' names no running cluster. To work on this machine, give "
            "--workers without --cluster."
        )
    if TOO_LATE_TO_SWITCH and "UV" in os.environ:  # uv sets this for all that it starts
        raise BrittleError(
            "Ray was imported before Brittle could stop it from sending the cluster your working "
            f"directory. Start the program again with {UV_SWITCH}=0 in its environment."
        )
    try:
        ray.init(address, logging_level=logging.ERROR)
    except Exception as error:  # Ray raises all kinds
        raise BrittleError(f"Can't reach a Ray cluster at {address}. {gist(error)}") from error
