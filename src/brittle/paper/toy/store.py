"""Where each thing lives in the toy experiment's folder, and how it is encoded."""

import io
import json
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from brittle.core.errors import BrittleError
from brittle.store.files import DiskFiles, parsed
from brittle.store.manifest import FORMAT
from brittle.store.migrate import migrated_toy
from brittle.store.run import RunStore

T = TypeVar("T")
Pixels = NDArray[np.float32]

CLASSES = ("vertical", "horizontal")
MULTISTART = "multistart"
ATTACKS = {"cw": "C&W", "ddn": "DDN", "pgd": "PGD", MULTISTART: "Multistart"}


class ToyManifest(BaseModel):
    format_version: int = FORMAT
    revision: int  # of the networks and their training
    seed: int
    settings: dict[str, Any]


class NetworkEntry(BaseModel):
    parameters: int
    learnt: bool
    # By shift, then by class. Both are empty unless it learnt.
    margins: dict[int, list[float]] = {}
    aligned_margins: dict[int, list[float]] = {}  # at shifts by whole patches


class ToyStore:
    def __init__(self, files: DiskFiles) -> None:
        self.files, self.name = files, str(files.root)

    def manifest(self) -> ToyManifest | None:
        def parse(content: bytes) -> ToyManifest:
            return ToyManifest.model_validate(migrated_toy(json.loads(content)))

        manifest = self._read("toy.json", parse)
        if manifest and manifest.format_version > FORMAT:
            raise BrittleError(f"{self.name} was written by a newer Brittle. Upgrade to open it.")
        return manifest

    def save_manifest(self, manifest: ToyManifest) -> None:
        self.files.write("toy.json", manifest.model_dump_json(indent=2).encode())

    def pixels(self, name: str = "stripes.npy") -> Pixels | None:
        return self._read(name, lambda content: np.load(io.BytesIO(content)))

    def save_stripes(self, images: Pixels) -> None:
        content = io.BytesIO()
        np.save(content, images)
        self.files.write("stripes.npy", content.getvalue())

    def network(self, name: str, seed: int) -> NetworkEntry | None:
        return self._read(f"networks/{name}-{seed}.json", NetworkEntry.model_validate_json)

    def weights(self, name: str, seed: int, load: Callable[[bytes], T]) -> T | None:
        return self._read(f"networks/{name}-{seed}.safetensors", load)

    def save_network(self, name: str, seed: int, entry: NetworkEntry, weights: bytes) -> None:
        """Save the weights first, so that a saved entry always has its weights."""
        self.files.write(f"networks/{name}-{seed}.safetensors", weights)
        self.files.write(f"networks/{name}-{seed}.json", entry.model_dump_json().encode())

    def run(self, seed: int) -> RunStore:
        """The ordinary run folder that holds the attacks on one seed's networks."""
        root = self.files.root / f"seed-{seed}"
        return RunStore(DiskFiles(root), str(root))

    def adversarial(self, seed: int, file: str) -> Pixels:
        """Load the adversarial example that a record's `file` names."""
        pixels = self.pixels(name := f"seed-{seed}/{file}")
        if pixels is None:
            raise BrittleError(
                f"{name} is gone from {self.name}. Delete seed-{seed} and run the command again."
            )
        return pixels

    def _read(self, name: str, parse: Callable[[bytes], T]) -> T | None:
        return parsed(self.files, self.name, name, parse)
