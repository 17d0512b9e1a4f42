"""The five-radius PGD-20 sweep: ours and each peer's, on the same weights and images."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import foolbox
import torch
import torchattacks
from harness import Work, adv_lib, timed, unwrapped, wrong
from torch import Tensor, nn

from brittle import compare

RADII = [levels / 255 for levels in (0.1, 0.3, 0.5, 1, 3)]
STEPS, STRIDE = 20, 2.5 / 20
Attack = Callable[[nn.Module, float, Tensor, Tensor], Tensor]


def with_torchattacks(model: nn.Module, radius: float, *batch: Tensor) -> Tensor:
    return torchattacks.PGD(model, radius, STRIDE * radius, STEPS, random_start=False)(*batch)


def with_foolbox(model: nn.Module, radius: float, *batch: Tensor) -> Tensor:
    attack = foolbox.attacks.LinfPGD(rel_stepsize=STRIDE, steps=STEPS, random_start=False)
    wrapped = foolbox.PyTorchModel(model, (0, 1), device=batch[0].device)
    return attack.run(wrapped, *batch, epsilon=radius)


def with_adv_lib(model: nn.Module, radius: float, *batch: Tensor) -> Tensor:
    settings = {"ε": radius, "steps": STEPS, "random_init": False, "relative_step_size": STRIDE}
    return adv_lib("pgd_linf", **settings)(model, *batch)


PEERS: dict[str, Attack] = {
    "torchattacks": with_torchattacks,
    "foolbox": with_foolbox,
    "foolbox-frozen": with_foolbox,
    "adv-lib": with_adv_lib,
}


def peer_errors(peer: str, work: Work, device: str) -> list[float]:
    model, images, labels = work
    model = copy.deepcopy(model).to(device).requires_grad_(not peer.endswith("frozen"))
    size = 8 if device == "cpu" else 128  # Brittle's own; larger ones are slower on a CPU
    batches = list(zip(images.to(device).split(size), labels.to(device).split(size), strict=True))
    return [
        torch.cat([wrong(model, PEERS[peer](model, radius, x, y), y) for x, y in batches])
        .float()
        .mean()
        .item()
        for radius in RADII
    ]


def our_errors(work: Work, device: str, **how: Any) -> list[float]:
    model = work[0] if device == "cpu" else unwrapped(work[0])
    results = compare(model, work[1:], "pgd", eps=RADII, device=device, progress=False, **how)
    return list(results.summary.query("study.str.startswith('pgd') and metric == 'error'").value)


def race_sweeps(title: str, work: Work, device: str, peers: Sequence[str]) -> None:
    """Our times include loading, the clean pass, the precision trial and the statistics."""
    ours = {"brittle pgd": {}, "brittle quick": {"settings": {"pgd.quick": True}}}
    if device != "cpu":
        ours["brittle fp32"] = {"precision": "fp32", "compile": False}
    entrants = {name: partial(our_errors, work, device, **how) for name, how in ours.items()}
    entrants |= {peer: partial(peer_errors, peer, work, device) for peer in peers}
    if device != "cpu":  # nobody pays for starting CUDA
        peer_errors(peers[0], (work[0], work[1][:2], work[2][:2]), device)
    results = {name: timed(entrant) for name, entrant in entrants.items()}
    fastest = min(
        [peer for peer in peers if "frozen" not in peer] or peers, key=lambda p: results[p][1]
    )
    print(f"{title}, {len(work[1])} images on {device}: time, speed against {fastest}, errors")
    for name, (errors, seconds) in results.items():
        ratio = results[fastest][1] / seconds
        print(
            f"  {name:<15}{seconds:7.1f} s {ratio:6.2f}×",
            *(f"{e:7.1%}" for e in errors),
            flush=True,
        )
