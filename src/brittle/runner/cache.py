"""Loads a run's models, and keeps the idle ones while they fit."""

import gc
import logging
import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Self

from brittle.config.models import ModelSpec
from brittle.core.access import Access
from brittle.core.errors import BrittleError, is_out_of_memory
from brittle.models import load_model, verified
from brittle.models.choosing import Trial
from brittle.models.classifier import Classifier
from brittle.models.lent import all_borrowed
from brittle.models.restriction import Restriction
from brittle.models.zero_shot import ClassTexts
from brittle.runner.memory import does_not_fit

logger = logging.getLogger(__name__)

IDLE_BYTES = 2**30


class ModelCache:
    """A model that is lent stays frozen while it is the one in use, until the cache is left."""

    def __init__(self, specs: Mapping[str, ModelSpec]) -> None:
        self.specs = specs
        self.fingerprints: dict[str, str] = {}
        self.restrictions: dict[str, Restriction] = {}
        self.texts = ClassTexts()
        self._held: dict[str, Classifier] = {}  # the one in use is last
        self._verified: set[str] = set()
        self._loan = ExitStack()
        self.trial: Trial | None = None  # until the run's images are known, none is verified

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._loan.close()

    def get(self, name: str) -> Classifier:
        self._loan.close()
        if self._held and name != (last := next(reversed(self._held))):
            self._held[last].cpu()  # the device is for the one in use
        model = self._held.pop(name) if name in self._held else self._load(name)
        if self.trial and name not in self._verified:
            model = self._verify(name, model, self.trial)
        self._held[name] = model
        self._loan.enter_context(all_borrowed(model))
        if name in self.restrictions:
            restriction = model.restriction = self.restrictions[name]
            if model.surrogate is not None:
                model.surrogate.restriction = Restriction(restriction.kept.tolist(), False)
        return model

    def _verify(self, name: str, model: Classifier, trial: Trial) -> Classifier:
        try:
            model = verified(model, self.specs[name], self.texts, self.specs, trial)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise does_not_fit(name, trial.pixels.device) from error
        self._verified.add(name)
        return model

    def _load(self, name: str) -> Classifier:
        self._verified.discard(name)
        if sum(map(_size, self._held.values())) > IDLE_BYTES:
            # The newest go, since a run takes its models in a cycle.
            while sum(map(_size, self._held.values())) > IDLE_BYTES:
                self._held.popitem()
            gc.collect(1)
        model = load_model(name, self.specs[name], self.texts, self.specs)
        fingerprint = model.fingerprint()
        logger.info("Loaded %s, with the fingerprint %.12s", name, fingerprint)
        if self.fingerprints.setdefault(name, fingerprint) != fingerprint:
            raise BrittleError(
                f"{name} has other weights each time that it is loaded. Load them from a file "
                "that nothing else is writing."
            )
        return model


def _size(model: Classifier) -> float:
    """The bytes of its tensors. A black box's are unknown, so it is never kept."""
    if model.checkpoint.access < Access.GRADIENTS:
        return math.inf
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
