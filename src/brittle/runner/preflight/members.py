"""Finds the members of a group whose weights files are gone."""

from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

from brittle.config.models import ModelSpec
from brittle.store.manifest import Manifest


def gone_members(specs: Mapping[str, ModelSpec], before: Manifest) -> list[str]:
    """The folder's members of the command's groups that have no file beside the other members'."""
    absent = [name for name, model in before.models.items() if model.group and name not in specs]
    return [name for name in absent if set(_has_a_file(name, specs)) == {False}]


def _has_a_file(absent: str, specs: Mapping[str, ModelSpec]) -> Iterator[bool]:
    """Look beside each member of the same table. A member is named TABLE/END-OF-ITS-PATH."""
    for name, spec in specs.items():
        if not (spec.weights and spec.group):
            continue
        table = spec.group if name.startswith(f"{spec.group}/") else name.partition("/")[0]
        end = PurePosixPath(name).parts[len(PurePosixPath(table).parts) :]
        paths = spec.weights.parts, spec.weights.with_suffix("").parts
        if absent.startswith(f"{table}/") and end and any(p[-len(end) :] == end for p in paths):
            file = spec.weights.parents[len(end) - 1] / absent.removeprefix(f"{table}/")
            yield file.is_file() or file.with_name(file.name + spec.weights.suffix).is_file()
