"""How often a run folder refuses a model that has changed, and one that hasn't.

The packaged Fashion-MNIST networks are hidden in a callable, so that no weights can be hashed.
Another precision stands in for another processor, and moves the outputs further than one does.
"""

import shutil
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable
from itertools import product
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from brittle import BrittleError
from brittle.config.settings import gather_settings
from brittle.paper.one_recipe import networks
from brittle.paper.one_recipe.experiment import HERE
from brittle.runner.comparison import run_comparison

Model = Callable[[Tensor], Tensor]
FAMILIES, SEEDS, IMAGES = ("cnn", "vit", "mixer"), 5, 100


def black_box(
    family: str, seed: int, labels: bool, dtype: torch.dtype = torch.float32, noise: float = 0
) -> Model:
    hidden = ModuleType("hidden")  # Brittle doesn't look for weights inside a module
    network = getattr(networks, family)().eval()
    network.load_state_dict(load_file(HERE / "trained" / family / f"seed{seed}.safetensors"))
    vars(hidden)["network"] = network.to(dtype)

    def model(pixels: Tensor) -> Tensor:
        if noise:  # from a generator that no seed fixes
            pixels = pixels + torch.tensor(np.random.default_rng().normal(0, noise, pixels.shape))
        logits: Tensor = hidden.network((2 * pixels - 1).to(dtype)).float()
        return logits.argmax(1) if labels else logits

    return model


def is_refused(model: Model, folder: Path, attacked: bool) -> bool:
    with np.load(HERE / "trained" / "test.npz") as file:
        data = file["images"][:IMAGES], file["labels"][:IMAGES]
    models = {"m": {"model": model, "classes": list("0123456789"), "channels": 1}}
    overrides, studies = {"boundary.steps": 60}, "boundary" if attacked else "clean"
    settings = gather_settings(models, None, overrides, data=data, studies=studies, out=folder)
    try:
        run_comparison(settings, progress=False, report=False)
    except BrittleError as error:
        if "holds a run in which" not in str(error):
            raise
        return True
    return False


def main() -> None:
    warnings.simplefilter("ignore")
    refused = defaultdict(list)

    def trial(case: str, first: Model, later: dict[str, Model], attacked: bool) -> None:
        with tempfile.TemporaryDirectory() as folder:
            is_refused(first, Path(folder, "first"), attacked)
            for change, model in later.items():
                copy = shutil.copytree(Path(folder, "first"), Path(folder, change))
                refused[f"{case}, {change}"].append(is_refused(model, copy, attacked))

    for family, seed, labels in product(FAMILIES, range(SEEDS), (True, False)):
        later = {
            "in fp64": black_box(family, seed, labels, torch.float64),
            "in bf16": black_box(family, seed, labels, torch.bfloat16),
            "retrained": black_box(family, (seed + 1) % SEEDS, labels),
        }
        trial("labels" if labels else "scores", black_box(family, seed, labels), later, True)
    for seed, labels in product(range(SEEDS), (True, False)):
        same, more = (black_box("cnn", seed, labels, noise=level) for level in (0.02, 0.2))
        later = {"unchanged": same, "ten times the noise": more}
        trial(f"random {'labels' if labels else 'scores'}", same, later, False)
    for case, outcomes in refused.items():
        print(f"{case:<40} {sum(outcomes)} of {len(outcomes)} refused")


if __name__ == "__main__":
    main()
