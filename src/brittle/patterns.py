"""A universal perturbation as a safetensors file."""

import json

import numpy as np
from safetensors.numpy import load, save

from brittle.records import Pattern

FOLDER = "perturbations/universal"  # in a run folder


def encode_pattern(pattern: Pattern) -> bytes:
    seen = " ".join(sorted(pattern.seen))
    about = {"source": pattern.source, "eps": repr(pattern.radius), "seen": seen}
    return save({"perturbation": pattern.perturbation}, about)


def decode_pattern(content: bytes) -> Pattern:
    """A file from elsewhere needs only the tensor."""
    perturbation = load(content)["perturbation"].astype(np.float32)
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    about = header.get("__metadata__", {})
    radius = float(about.get("eps", np.abs(perturbation).max()))
    return Pattern(
        perturbation, about.get("source", ""), radius, frozenset(about.get("seen", "").split())
    )
