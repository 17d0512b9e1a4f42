"""Perturbations that are made on one model and kept for the others."""

import io
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load, save

from brittle.core.errors import BrittleError, gist
from brittle.core.naming import file_stem
from brittle.core.records import NOISE, SAVED, TransferPerturbation, UniversalPerturbation
from brittle.store.run import RunStore

FOLDER = "perturbations/universal"


def load_transfer(store: RunStore, source: str, image: str) -> TransferPerturbation | None:
    name = _transfer_file(source, image)
    return store.read(name, lambda content: TransferPerturbation(**np.load(io.BytesIO(content))))


def extend_transfer(store: RunStore, source: str, image: str, new: TransferPerturbation) -> None:
    """Store these radii's rows after those that the image already has."""
    parts, content = [*filter(None, [load_transfer(store, source, image)]), new], io.BytesIO()
    arrays: Any = {key: np.concatenate([vars(part)[key] for part in parts]) for key in vars(new)}
    np.savez_compressed(content, **arrays)
    store.files.write(_transfer_file(source, image), content.getvalue())


def _transfer_file(source: str, image: str) -> str:
    return f"perturbations/transfer/{file_stem(source)}/{file_stem(image)}.npz"


def universal_file(source: str, radius_index: int) -> str:
    return f"{FOLDER}/{file_stem(source)}-{radius_index}.safetensors"


def stored_universal(store: RunStore) -> list[UniversalPerturbation]:
    names = (name for name in store.files.list(FOLDER) if name.endswith(".safetensors"))
    return [found for name in names if (found := store.read(name, decode_universal))]


def encode_universal(universal: UniversalPerturbation) -> bytes:
    seen = " ".join(sorted(universal.seen))
    about = {"source": universal.source, "eps": repr(universal.radius), "seen": seen}
    return save({"perturbation": universal.perturbation}, about)


def decode_universal(content: bytes) -> UniversalPerturbation:
    """Read a safetensors file. One from elsewhere needs only the tensor, and no metadata."""
    perturbation = load(content)["perturbation"].astype(np.float32)
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    about = header.get("__metadata__", {})
    radius = float(about.get("eps", np.abs(perturbation).max()))
    return UniversalPerturbation(
        perturbation, about.get("source", ""), radius, frozenset(about.get("seen", "").split())
    )


def read_saved(path: Path) -> tuple[UniversalPerturbation, ...]:
    """Read the universal perturbations in a file, a folder of such files, or an earlier run."""
    folder = path / FOLDER if (path / FOLDER).is_dir() else path
    found = {}
    for file in sorted(folder.glob("*.safetensors")) if folder.is_dir() else [path]:
        try:
            saved = decode_universal(file.read_bytes())
        except Exception as error:  # missing, cut off, or some other file
            raise BrittleError(
                f"{file} is no safetensors file with a tensor called 'perturbation'. {gist(error)}"
            ) from error
        if not np.abs(saved.perturbation).max() <= saved.radius * (1 + 1e-6) <= 1:
            raise BrittleError(f"{file} goes past its radius. Pixels run from 0 to 1.")
        name = (saved.source or file.stem) + SAVED
        if (name, saved.radius) in found:
            name = file.stem + SAVED
        if saved.source != NOISE or file == path:
            found[name, saved.radius] = replace(saved, source=name)
    if not found:
        raise BrittleError(f"{path} holds no universal perturbations.")
    return tuple(found.values())
