"""A model rewritten as affine layers and ReLUs, which is the only form that the bounds know."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from brittle.bounds.affine import Affine, Vector
from brittle.bounds.operations import RULES, Builder, check_size, connections
from brittle.bounds.tracing import Step, Unsupported, Value, trace

SOFTMAXES = ("softmax", "log_softmax")  # as a last step they keep the order of the classes
KNOWN = {*RULES, *SOFTMAXES}
MOST_WEIGHTS = 200_000_000  # beyond this, one image takes too long whatever the memory
BYTES_A_WEIGHT = 48  # with the copies that are made while a layer is built or bounded
TRIAL_IMAGES = 4
MISMATCH = 1e-3  # of the largest output; more than this is not rounding
LEAST_SLACK = 1e-4
ROUNDINGS = 16  # how many times the rounding that was measured a margin must exceed

Model = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Network:
    layers: list[Affine]  # the input of each layer of ReLUs
    logits: Affine
    softmax: str  # the model's last step, if it is one of SOFTMAXES

    def __call__(self, image: Tensor) -> Vector:
        sources = [image.detach().cpu().double().numpy().ravel()]
        for layer in self.layers:
            sources.append(np.maximum(layer(sources), 0))
        return self.logits(sources)

    def slack(self, model: Model, images: Tensor) -> float:
        """The margin that a proof needs near these images, to outweigh the model's own rounding.

        It refuses a model whose outputs on them are not this network's.
        """
        logits = torch.from_numpy(np.stack([self(image) for image in images]))
        with torch.no_grad():
            outputs = model(images.clone()).cpu().double()
        expected = getattr(logits, self.softmax)(1) if self.softmax else logits
        size = logits.abs().max().item()
        gap = (outputs - expected).abs().max().item() if outputs.shape == logits.shape else np.inf
        if not gap <= MISMATCH * size < np.inf:  # which a NaN fails too
            raise Unsupported("doesn't answer as the operations that were recorded from it do")
        return max(LEAST_SLACK, ROUNDINGS * max(gap, size * torch.finfo().eps))


def network_of(model: Model, image: Tensor) -> Network:
    """Rewrite a model for images of this one's shape, or raise `Unsupported` with the reason."""
    traced, output = trace(model, image[None], KNOWN)
    softmax = ""
    last = traced[output.step - 1] if output.step and len(output.shape) == 2 else None
    if last and last.name in SOFTMAXES and last.arguments["dim"] in (1, -1):
        softmax, output = last.name, last.arguments["self"]
    steps = _leading_to(output, traced)
    if inner := next((step.name for step in steps if step.name in SOFTMAXES), None):
        raise Unsupported(f"uses {inner} before its last step, for which Brittle has no bound")
    most = min(MOST_WEIGHTS, psutil.virtual_memory().available // BYTES_A_WEIGHT)
    check_size(sum(map(connections, steps)), most)

    builder = Builder(image.numel(), most)
    last_reader = {value.step: step.result for step in steps for value in _inputs(step)}
    for step in steps:
        builder.values[step.result.step] = RULES[step.name](builder, step)
        for value in _inputs(step):
            if last_reader[value.step] == step.result:
                builder.values.pop(value.step, None)

    if not _are_alike(traced, trace(model, image[None], KNOWN)[0]):
        raise Unsupported("is random, or changes from one pass to the next")
    network = Network(builder.layers, builder.of(output), softmax)
    noise = torch.rand(TRIAL_IMAGES, *image.shape, generator=torch.Generator().manual_seed(0))
    network.slack(model, torch.cat([image[None], noise.to(image)]))
    return network


def _are_alike(first: list[Step], second: list[Step]) -> bool:
    ours, theirs = tree_leaves(first), tree_leaves(second)
    return len(ours) == len(theirs) and all(
        a.equal(b) if isinstance(a, Tensor) and isinstance(b, Tensor) else a == b
        for a, b in zip(ours, theirs, strict=True)
    )


def _inputs(step: Step) -> list[Value]:
    return [leaf for leaf in tree_leaves(step.arguments) if isinstance(leaf, Value)]


def _leading_to(output: Value, steps: list[Step]) -> list[Step]:
    needed = {output}
    for step in reversed(steps):
        if step.result in needed:
            needed.update(_inputs(step))
    return [step for step in steps if step.result in needed]
