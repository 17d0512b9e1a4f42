"""Trains each seed's networks, and hands those that learnt to `brittle.compare`."""

import warnings
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from brittle.api import compare
from brittle.core.seeding import keyed_seed
from brittle.engine.device import choose_device, true_fp32
from brittle.paper.toy.multistart import Multistart
from brittle.paper.toy.networks import build, has_learnt, speed_up, train
from brittle.paper.toy.settings import ToySettings
from brittle.paper.toy.store import CLASSES, MULTISTART, NetworkEntry, ToyManifest, ToyStore
from brittle.paper.toy.stripes import shifted_margins, stripes
from brittle.runner.progress import Display
from brittle.store.files import locked
from brittle.store.merging import check_same

# Raise it with any change to the images, networks or training, so that older folders are refused.
REVISION = 1
SECONDS_A_STEP = {"FC": 0.012, "CNN": 0.016, "ViT": 0.04, "Mixer": 0.04}  # at 224 px, on 2 cores
SECONDS_A_SEED = 10  # for loading and the run folder's report


def estimate_seconds(settings: ToySettings) -> float:
    """Roughly estimate the experiment's time on two CPU cores."""
    steps = settings.train_steps + settings.cw_rounds * settings.cw_steps
    steps += settings.ddn_steps + settings.pgd_steps
    if settings.starts:
        steps += round(Multistart(starts=settings.starts, steps=settings.start_steps).passes() / 2)
    scale = max(0.2, (settings.size / 224) ** 2)  # small images still pass through all the weights
    a_step = scale * sum(SECONDS_A_STEP[name] for name in settings.names)
    return settings.seeds * (steps * a_step + SECONDS_A_SEED)


def run_toy(
    settings: ToySettings, folder: Path, seed: int, device: str | None, progress: bool
) -> None:
    """Do what is left of the experiment in `folder`. `read_toy` reads the results."""
    chosen = choose_device(device)
    with locked(folder.expanduser()) as files:
        store = ToyStore(files)
        _check_manifest(store, settings, seed)
        store.save_stripes(stripes(settings.size).numpy())
        for index in range(settings.seeds):
            learnt = {}
            with Display(progress) as display, true_fp32(chosen):
                for name in settings.names:
                    title = f"Toy experiment, seed {index + 1} of {settings.seeds}: the {name}"
                    display.status(f"{title} network")
                    network = _trained(store, settings, name, index, seed, chosen)
                    if network is not None:
                        learnt[name] = speed_up(network)
                    else:
                        display.console.print(f"{title} didn't learn, and is left out.")
            if learnt:
                out = store.run(index).name
                _attack(learnt, settings, out=out, seed=seed, device=device, progress=progress)


def _check_manifest(store: ToyStore, settings: ToySettings, seed: int) -> None:
    now = ToyManifest(revision=REVISION, seed=seed, settings=settings.model_dump())
    if (before := store.manifest()) is None:
        store.save_manifest(now)
        return
    check_same(store.name, "the toy networks of revision", before.revision, now.revision)
    check_same(store.name, "the seed", before.seed, now.seed)
    # A multistart search may join a folder that has none.
    free = () if before.settings["starts"] else ("starts", "start_steps")
    for key, value in now.settings.items():
        if key not in free:
            check_same(store.name, f"toy.{key}", before.settings[key], value)
    if before != now:
        store.save_manifest(now)


def _trained(
    store: ToyStore, settings: ToySettings, name: str, index: int, seed: int, device: torch.device
) -> nn.Module | None:
    """Load the network from the folder, or train it. Return None if it didn't learn the images."""
    network = build(name, settings.size, settings.normalisation, keyed_seed(seed, name, index))
    entry = store.network(name, index)
    if entry and (weights := store.weights(name, index, safetensors.torch.load)):
        network.load_state_dict(weights)
    else:
        images = stripes(settings.size).to(device)
        train(network.to(device), images, settings.train_steps, settings.train_rate)
        entry = NetworkEntry(
            parameters=sum(parameter.numel() for parameter in network.parameters()),
            learnt=has_learnt(network, images),
        )
        if entry.learnt:
            entry.margins = shifted_margins(network, settings.size, device)
            entry.aligned_margins = shifted_margins(network, settings.size, device, aligned=True)
        store.save_network(name, index, entry, safetensors.torch.save(network.cpu().state_dict()))
    return network if entry.learnt else None


def _attack(networks: dict[str, nn.Module], settings: ToySettings, **arguments: Any) -> None:
    """Attack the networks. `arguments` are further ones for `compare`."""
    images = stripes(settings.size)
    models = {name: {"model": network, "classes": CLASSES} for name, network in networks.items()}
    data = (images, torch.arange(len(images)))
    run = partial(compare, models, data, norm="l2", export="exact", **arguments)
    apart = float(torch.dist(*images))
    searches = {
        "cw.rounds": settings.cw_rounds,
        "cw.steps": settings.cw_steps,
        "cw.rate": settings.cw_rate,
        "cw.first_c": settings.cw_first_c,
        "ddn.steps": settings.ddn_steps,
        "ddn.first_radius": apart / 5,
    }
    own = {}
    if settings.starts:
        own[MULTISTART] = Multistart
        searches[f"{MULTISTART}.starts"] = settings.starts
        searches[f"{MULTISTART}.steps"] = settings.start_steps
    pgd = {"pgd.steps": settings.pgd_steps, "pgd.stable_loss": True}
    with warnings.catch_warnings():
        # Two images are soon learnt by heart, and no loss used here is troubled by that.
        warnings.filterwarnings("ignore", ".*logits are saturated")
        # After a kill, the first run would warn of what the second is about to finish.
        warnings.filterwarnings("ignore", ".*PGD, L2 is unfinished")
        run(studies=["cw", "ddn"], attacks=own, eps=settings.pgd_radius, settings=searches)
        # Under the paper's protocol PGD takes every step, rather than stop at its first success.
        run(studies=["pgd"], eps=settings.pgd_radius, settings=pgd, protocol="paper")
