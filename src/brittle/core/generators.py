"""The global random generators of torch, NumPy and Python, which users' code draws from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


@contextmanager
def randomness_restored(device: torch.device) -> Iterator[None]:
    """Leave the generators of torch, NumPy and Python as they were."""
    of_numpy, of_python = np.random.get_state(), random.getstate()
    try:
        kind, devices = (device.type, [device]) if _has_generator(device) else ("cuda", [])
        with torch.random.fork_rng(devices, device_type=kind):
            yield
    finally:
        np.random.set_state(of_numpy)
        random.setstate(of_python)


@contextmanager
def fixed_randomness(device: torch.device, seed: int = 0) -> Iterator[None]:
    """Give a model the same draws each time."""
    with randomness_restored(device):
        seed_all(seed, device)
        yield


def generator_states(device: torch.device) -> list[Any]:
    """Values that change whenever anything draws from one of the generators."""
    states = [torch.get_rng_state()]
    if _has_generator(device):
        states.append(torch.get_device_module(device).get_rng_state(device))
    of_numpy: Any = np.random.get_state()
    return [
        *(state.numpy().tobytes() for state in states),
        of_numpy[1].tobytes(),
        of_numpy[2:],
        random.getstate(),
    ]


def seed_all(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda" and _has_generator(device):
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def _has_generator(device: torch.device) -> bool:
    """Whether the device has one of its own. CUDA makes them when it first holds a tensor."""
    if device.type == "cuda":
        return bool(torch.cuda.is_initialized())
    return device.type not in ("cpu", "meta")
