"""The model of `brittle.attack`: the caller's own, with no copy and no preprocessing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from brittle.core.errors import BrittleError, gist, is_out_of_memory
from brittle.models.exported import Exported, is_exported
from brittle.models.guarded import Guarded
from brittle.models.lent import Lent, all_borrowed
from brittle.models.outputs import describe, logits_in, without_unit_sides
from brittle.models.parts import only_wraps
from brittle.models.settling import settle


class Borrowed(Guarded):
    """A model from fp32 pixels to fp32 logits, whatever its own dtype and kind of output."""

    name = "The model"

    def __init__(self, model: Callable[[Tensor], Any], images: Tensor) -> None:
        super().__init__()
        # Each pass of this wrapper waits for the other processes, which may have stopped early.
        if isinstance(model, nn.parallel.DistributedDataParallel) and only_wraps(model):
            model = model.module
        if isinstance(model, nn.Module) and is_exported(model):
            model = Exported(model)
        self.network = lent = Lent(model)
        self.device = lent.device or images.device

    def scores(self, pixels: Tensor) -> Tensor:
        try:
            logits = without_unit_sides(logits_in(self.network(pixels), None))
        except Exception as error:  # a model's own code raises all kinds
            if is_out_of_memory(error):
                raise
            raise BrittleError(
                f"The model failed on images of shape {tuple(pixels.shape)}. {gist(error)}"
            ) from error
        if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != len(pixels):
            raise BrittleError(
                f"The model returned {describe(logits)} for {len(pixels)} images. It must return "
                "batch × class logits: alone, first in a tuple, or under the key 'logits'."
            )
        return logits.to(pixels.device)


@contextmanager
def in_evaluation_mode(model: Borrowed, images: Tensor, alone: bool = False) -> Iterator[None]:
    """Freeze and guard the model until the block ends. `alone` is for a batch size of 1."""
    with all_borrowed(model):
        settle(model, images[:1], alone)
        yield
