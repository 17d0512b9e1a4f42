"""Finds whether a model's answers are random, even if they only seldom are."""

from collections.abc import Callable

import torch
from torch import Tensor

from brittle.core.generators import generator_states
from brittle.remedies.traced import Traced

# Passes, if the model is seen to draw. They miss one pass in twenty once in 30,000 runs.
AFTER_A_DRAW = 200


@torch.no_grad()
def passes_until_a_change(
    module: Callable[[Tensor], Tensor], pixels: Tensor, classes: int, repeats: int
) -> tuple[int, bool]:
    """How many passes were made, and whether the last differed from the first.

    A model with a generator of its own can't be seen to draw, so it gets `repeats` passes anyway.
    """

    def outputs(batch: Tensor) -> list[Tensor]:
        # A one-hot answer hides most of the changes, which the scores before it show.
        with Traced(batch, classes) as trace:
            answer = module(batch)
        return [answer, *trace.by_class.values()]

    before = generator_states(pixels.device)
    module(pixels[:1])
    if generator_states(pixels.device) != before:
        repeats = AFTER_A_DRAW
    made = 0
    for batch, count in ((pixels, 2), (pixels[:1], repeats - 2)):
        expected, made = outputs(batch), made + 1
        for _ in range(count - 1):
            found, made = outputs(batch), made + 1
            if len(found) != len(expected) or any(map(differ, expected, found)):
                return made, True
    return made, False


def differ(first: Tensor, second: Tensor) -> bool:
    """Whether any logit's gap to the top one differs, whatever offset or mask the model adds."""
    if first.equal(second):
        return False
    if first.shape[1] == 1:
        return not first.allclose(second, 1e-3, 1e-6, equal_nan=True)
    top = first.topk(2)
    gaps, others = (logits - logits.gather(1, top.indices[:, :1]) for logits in (first, second))
    spread = top.values.diff().abs().nan_to_num(0, 0, 0).mean()
    allowed = 1e-3 * (gaps.abs() + spread) + 1e-5 * top.values[:, :1].abs() + 1e-6
    return bool(((gaps - others).abs() > allowed).any())
