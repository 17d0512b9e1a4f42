"""Imports follow the data: no package reaches for a later one."""

import ast
import subprocess
import sys
from pathlib import Path

import brittle

ROOT = Path(brittle.__file__).parent
LAYERS = [
    "core",
    "config threats",
    "distortions attacks remedies bounds",
    "models",
    "data",
    "engine store",
    "diagnosis",
    "studies analysis",
    "report",
    "runner",
    "api in_memory",
    "paper",
    "cli __init__",
    "__main__",
]
LAYER = {part: index for index, parts in enumerate(LAYERS) for part in parts.split()}
LOADS_TORCH = ("torch", "brittle.core.fingerprints", "brittle.core.imagenet", "brittle.threats")
LOADS_TORCH += ("brittle.engine", "brittle.studies", "brittle.models", "brittle.data")
UNKNOWN_TO = {
    "data": ("brittle.models", "brittle.attacks"),
    "analysis": (*LOADS_TORCH, "matplotlib"),
    "report": LOADS_TORCH,
    "store": (*LOADS_TORCH, "brittle.attacks"),
    "attacks": ("rich", "pathlib"),
    "bounds": ("rich", "pathlib", "brittle.core.records"),
    "engine": ("brittle.attacks.pgd", "brittle.attacks.autoattack", "brittle.data", "pathlib"),
}
UNKNOWN_TO["engine"] += tuple(f"brittle.core.records.{kind}" for kind in ("Record", "Description"))


def imports():
    for file in ROOT.rglob("*.py"):
        part = file.relative_to(ROOT).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import"
                yield from ((part, f"{node.module}.{name.name}") for name in node.names)
            elif isinstance(node, ast.Import):
                yield from ((part, name.name) for name in node.names)


def test_no_import_points_at_a_later_layer():
    inner = {(part, name.split(".")[1]) for part, name in imports() if name.startswith("brittle.")}
    assert len(inner) > 50
    assert not {(a, b) for a, b in inner if a != b and LAYER[b] >= LAYER[a]}


def test_each_part_knows_nothing_of_what_it_should_not():
    assert not {
        (part, name) for part, name in imports() if name.startswith(UNKNOWN_TO.get(part, ()))
    }


def test_listing_the_studies_imports_no_library_of_models():
    command = [sys.executable, "-X", "importtime", "-m", "brittle", "list"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "torch" in loaded
    assert not loaded & {"timm", "torchvision", "transformers", "pandas", "scipy.stats", "ray"}
