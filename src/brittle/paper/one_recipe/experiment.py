"""The packaged models and images, and the settings that suit them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from brittle.config.settings import Settings, gather_settings
from brittle.core.errors import BrittleError
from brittle.data.memory import open_memory
from brittle.data.source import Source
from brittle.paper.families import FAMILIES
from brittle.paper.one_recipe import SMALL_MODELS

HERE = Path(__file__).parent
CLASSES = (
    "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat",
    "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
)  # fmt: skip
MODELS = {
    title: {
        "model": f"{HERE / 'networks.py'}:{family}",
        "weights": HERE / "trained" / family / "*.safetensors",
        "mean": 0.5,
        "std": 0.5,
        "channels": 1,
        "size": 28,
        "classes": CLASSES,
    }
    for family, title in FAMILIES.items()
}
IMAGES, DEMO_IMAGES, DEMO_SEEDS = 500, 60, 3
RADII, L2_RADII = "1/255,2/255,4/255,8/255,16/255", "0.1,0.25,0.5,1,2"
STUDY_SETTINGS: dict[str, dict[str, Any]] = {
    "fgsm": {"eps": RADII},
    "pgd": {"eps": RADII},
    "classwise": {"eps": "8/255"},
    "cw": {"eps": L2_RADII},
    "deepfool": {"eps": L2_RADII},
    "boundary": {"eps": L2_RADII, "steps": 2000},
    "bandits": {"eps": 1, "queries": 2000, "tiles": 14},
    "universal": {"eps": "32/255"},
    "frequency": {"spectrum_eps": "8/255"},
    # The others blur or warp by a number of pixels that is meant for 224.
    "corruptions": {
        "names": "gaussian_noise,shot_noise,impulse_noise,zoom_blur,brightness,contrast,pixelate,"
        "jpeg_compression"
    },
}


def fashion_mnist() -> Source:
    with np.load(HERE / "trained" / "test.npz") as file:
        source = open_memory((file["images"], [CLASSES[label] for label in file["labels"]]))
    name = "Fashion-MNIST"
    return replace(source, name=name, kind=name, classes=CLASSES, notes=[SMALL_MODELS])


def one_recipe_settings(given: Settings) -> Settings:
    """Put the packaged images and their settings under whatever the user has set."""
    if given.data is not None or given.models != gather_settings(MODELS).models:
        raise BrittleError("--one-recipe brings its own models and images. Leave yours out.")
    tables = {name: dict(table) for name, table in STUDY_SETTINGS.items()}
    if given.eps is not None or "norm" in given.model_fields_set:
        for name in ("fgsm", "pgd"):
            del tables[name]["eps"]
    for name, table in given.study_settings.items():
        tables[name] = tables.get(name, {}) | table
    changes = {"data": fashion_mnist(), "study_settings": tables, "limit": given.limit or IMAGES}
    return given.model_copy(update=changes)


def demo_settings(out: Path) -> Settings:
    """The default studies, on as many models and images as two slow cores do in two minutes."""
    settings = one_recipe_settings(gather_settings(MODELS, eps=RADII, limit=DEMO_IMAGES, out=out))
    seeds = tuple(f"/seed{seed}" for seed in range(DEMO_SEEDS))
    models = {name: spec for name, spec in settings.models.items() if name.endswith(seeds)}
    return settings.model_copy(update={"models": models})
