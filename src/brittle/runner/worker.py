"""One worker. It holds a model, and gets everything else with each task."""

import pickle
from dataclasses import replace
from importlib.metadata import version
from typing import Any, NamedTuple

import torch

from brittle.core.errors import BrittleError, gist
from brittle.data.source import Item
from brittle.engine.device import choose_device, describe_device, true_fp32
from brittle.models.copying import HALF_SLACK, TOLERANCE, answers, difference
from brittle.models.lent import all_borrowed
from brittle.remedies.remedy import Remedies
from brittle.runner.memory import probe_pixels, retry_until_it_fits, set_up
from brittle.studies.task import LoadedModel


class SentModel(NamedTuple):
    """What a worker needs to load a model."""

    pickled: bytes
    answers: Any  # the driver's for the probe, as an array, unless no seed fixes them
    shape: tuple[int, ...]
    batch_size: int | None
    remedies: Remedies


class TaskResult(NamedTuple):
    outputs: list[Any]
    search: str
    batch_size: int


class Worker:
    def __init__(self, on_gpu: bool, threads: int) -> None:
        torch.set_num_threads(threads)
        self.device = choose_device("cuda" if on_gpu else "cpu")
        self.loaded: LoadedModel | None = None

    def describe(self) -> tuple[str, str]:
        return version("brittle"), describe_device(self.device)

    def run(
        self, model: SentModel | None, task: bytes, pixels: dict[Item, Any]
    ) -> TaskResult | BrittleError:
        """Run a task on this model, or else on the last one that was sent."""
        try:
            with true_fp32(self.device):
                if model:
                    self._load(model)
                return self._run(_unpickle(task), pixels)
        except BrittleError as error:
            return error  # if it were raised, Ray would put a traceback in its message

    def _load(self, model: SentModel) -> None:
        self.loaded = None  # before the next model loads
        classifier = _unpickle(model.pickled)
        if model.answers is not None:
            found = answers(classifier, probe_pixels(model.shape, torch.device("cpu")))
            # Another processor's rounding may move a quantised or half-precision model that far.
            if difference(torch.tensor(model.answers), found) > TOLERANCE * HALF_SLACK:
                raise BrittleError(
                    f"A worker's copy of {classifier.name} doesn't answer as the model does. Run "
                    "it without --workers and --cluster."
                )
        self.loaded = set_up(classifier, model.shape, self.device, model.batch_size, model.remedies)

    def _run(self, task: Any, pixels: dict[Item, Any]) -> TaskResult:
        loaded = self.loaded
        assert loaded is not None, "The driver sends a model with a worker's first task."
        task = replace(task, read=lambda items: [torch.tensor(pixels[item]) for item in items])
        with all_borrowed(loaded.module):
            outputs = retry_until_it_fits(lambda: [*filter(None, task.run(loaded, task))], loaded)
        return TaskResult(outputs, loaded.tuning, loaded.batch_size)


def _unpickle(content: bytes) -> Any:
    """Unpickle what this run's own driver sent."""
    try:
        return pickle.loads(content)
    except Exception as error:
        raise BrittleError(
            f"A worker can't rebuild the model or the attack. {gist(error)} Install the same "
            "packages on every machine."
        ) from error
