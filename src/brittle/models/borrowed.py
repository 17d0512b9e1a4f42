"""A caller's own model, used where it is and handed back as it was."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from brittle.core.errors import BrittleError, gist, is_out_of_memory
from brittle.models.outputs import describe, logits_in


class Borrowed(nn.Module):
    """A model from fp32 pixels to fp32 logits, whatever its own dtype and kind of output."""

    def __init__(self, model: Callable[[Tensor], Any], images: Tensor) -> None:
        super().__init__()
        # Each pass of this wrapper waits for the other processes, which may have stopped early.
        if isinstance(model, nn.parallel.DistributedDataParallel):
            model = model.module
        self.model = model
        like = next((p for p in self.parameters() if p.is_floating_point()), images)
        self.device, self.dtype = like.device, like.dtype

    def forward(self, pixels: Tensor) -> Tensor:
        try:
            # Copied, since a model may change its input in place.
            logits = logits_in(self.model(pixels.to(self.dtype, copy=True)), None)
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
        # A single logit is the odds of class 1 against class 0.
        return functional.pad(logits.float(), (1, 0)) if logits.shape[1] == 1 else logits.float()


@contextmanager
def in_evaluation_mode(model: nn.Module, images: Tensor) -> Iterator[None]:
    """Put every module that a pass calls in evaluation mode, on copies of its buffers.

    One pass on `images` finds the modules that `model` reaches by a closure or a plain list.
    """
    seen: set[nn.Module] = set()
    thread = threading.get_ident()

    def freeze(module: nn.Module, _inputs: Any = None) -> None:
        if module in seen or threading.get_ident() != thread:
            return
        parts = [part for part in module.modules() if part not in seen]
        seen.update(parts)
        for part in reversed(parts):  # undone from the top down, since `train` reaches children
            undo.callback(part.train, part.training)
            for name, buffer in part.named_buffers(recurse=False):
                undo.callback(setattr, part, name, buffer)
                setattr(part, name, buffer.clone())
        module.eval()

    with ExitStack() as undo:
        freeze(model)
        with nn.modules.module.register_module_forward_pre_hook(freeze), torch.no_grad():
            model(images)
        yield
