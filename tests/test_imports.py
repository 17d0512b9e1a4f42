"""Imports follow the data: no part of the package reaches for a later stage."""

import ast
from pathlib import Path

import brittle

ROOT = Path(brittle.__file__).parent
STAGES = [
    "errors seeding access imagenet aliases flags",
    "options naming radii limits downloads fingerprints",
    "settings records",
    "patterns distortions attacks models",
    "data",
    "labels plan",
    "studies engine store",
    "report",
    "run",
    "results",
    "api",
    "toy",
    "paper",
    "cli __init__",
    "__main__",
]
STAGE = {part: index for index, parts in enumerate(STAGES) for part in parts.split()}
UNKNOWN_TO = {
    "data": ("brittle.models", "brittle.attacks"),
    "report": ("torch", "brittle.engine", "brittle.studies", "brittle.models", "brittle.data"),
    "store": ("torch", "brittle.attacks", "brittle.plan"),
    "attacks": ("rich", "pathlib"),
    "engine": ("brittle.attacks.pgd", "brittle.attacks.autoattack", "ray"),
}


def imports():
    for file in ROOT.rglob("*.py"):
        part = file.relative_to(ROOT).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import"
                yield from ((part, f"{node.module}.{name.name}") for name in node.names)
            elif isinstance(node, ast.Import):
                yield from ((part, name.name) for name in node.names)


def test_no_import_points_at_a_later_stage():
    inner = {(part, name.split(".")[1]) for part, name in imports() if name.startswith("brittle.")}
    assert len(inner) > 100
    assert not {(a, b) for a, b in inner if a != b and STAGE[b] >= STAGE[a]}


def test_each_part_knows_nothing_of_what_it_should_not():
    assert not {
        (part, name) for part, name in imports() if name.startswith(UNKNOWN_TO.get(part, ()))
    }
