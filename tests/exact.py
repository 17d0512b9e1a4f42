"""A tiny network's exact least margin in an L∞ box, from a mixed-integer linear program.

It shares no code with Brittle's bounds. It learns each affine layer by calling it on a basis.
"""

import copy

import numpy as np
import torch
from scipy.optimize import Bounds, LinearConstraint, milp
from torch import nn
from torch.nn import functional

VARIABLES = 400  # at most


class Residual(nn.Module):
    def __init__(self, *body, skip=None):
        super().__init__()
        self.body, self.skip = nn.Sequential(*body), skip or nn.Identity()

    def forward(self, x):
        return self.body(x) + self.skip(x)


class Program:
    """A value is a batch. Its first row is a constant, and row k multiplies variable k."""

    def __init__(self):
        self.low, self.high, self.whole, self.rows = [1.0], [1.0], [0], []

    def variable(self, low, high, whole=0):
        self.low, self.high, self.whole = [*self.low, low], [*self.high, high], [*self.whole, whole]
        return functional.one_hot(torch.tensor(len(self.low) - 1), VARIABLES).double()

    def range_of(self, value):
        ends = value[: len(self.low)] * torch.tensor([self.low, self.high], dtype=torch.float64)
        return ends.amin(0).sum().item(), ends.amax(0).sum().item()

    def maximum(self, rivals):
        ranges = [self.range_of(rival) for rival in rivals]
        low, high = map(max, zip(*ranges, strict=True))
        kept = [(r, least) for r, (least, most) in zip(rivals, ranges, strict=True) if most >= low]
        if len(kept) == 1:
            return kept[0][0]
        one = functional.one_hot(torch.tensor(0), VARIABLES)
        largest, wins = self.variable(low, high), [self.variable(0, 1, 1) for _ in kept]
        self.rows += [sum(wins) - one]
        for (rival, least), win in zip(kept, wins, strict=True):
            self.rows += [largest - rival, rival + (high - least) * (one - win) - largest]
        return largest

    def through(self, layer, value):
        if isinstance(layer, nn.Sequential):
            for each in layer:
                value = self.through(each, value)
            return value
        if isinstance(layer, Residual):
            return self.through(layer.body, value) + self.through(layer.skip, value)
        flat = value.flatten(1).T
        if isinstance(layer, nn.ReLU):
            found = [self.maximum([each, 0 * each]) for each in flat]
            return torch.stack(found, 1).view_as(value)
        if isinstance(layer, nn.MaxPool2d):
            numbers = torch.arange(1.0, len(flat) + 1).view(-1, 1, *value.shape[2:])
            options = layer.kernel_size, layer.dilation, layer.padding, layer.stride
            windows = functional.unfold(numbers, *options).transpose(1, 2).flatten(0, 1).long()
            found = [self.maximum(flat[window[window > 0] - 1]) for window in windows]
            return torch.stack(found, 1).view(layer(value).shape)
        found = layer(value)
        return torch.cat([found[:1], found[1:] - layer(0 * value[:1])])


@torch.no_grad()
def least_margin(model, image, label, radius):
    """The least lead of the label's logit over another, within the radius and from 0 to 1."""
    model, image, program = copy.deepcopy(model).double(), image.double(), Program()
    ends = [(image + side * radius).clamp(0, 1).flatten().tolist() for side in (-1, 1)]
    pixels = torch.stack([program.variable(*each) for each in zip(*ends, strict=True)], 1)
    logits = program.through(model, pixels.view(-1, *image.shape))
    count, least = len(program.low), np.inf
    rows = [LinearConstraint(torch.stack(program.rows)[:, :count], 0)] if program.rows else []
    for rival in set(range(logits.shape[1])) - {label}:
        found = milp(
            (logits[:count, label] - logits[:count, rival]).numpy(),
            constraints=rows,
            integrality=program.whole,
            bounds=Bounds(program.low, program.high),
            options={"mip_rel_gap": 0},
        )
        worst = torch.from_numpy(found.x[1 : 1 + image.numel()]).view(1, *image.shape)
        (outputs,) = model(worst)
        margin = (outputs[label] - outputs[rival]).item()
        assert found.success and abs(margin - found.fun) < 1e-4  # the program is the network
        least = min(least, margin)
    return least
