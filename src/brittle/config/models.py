"""The run's models, from arguments, `[models.NAME]` tables and `[defaults]`."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveFloat

from brittle.config.options import Commas, Options
from brittle.core.errors import BrittleError, did_you_mean, some_of
from brittle.core.paths import leads_outside
from brittle.core.resizing import Size

Table = dict[str, Any]
WILDCARDS = set("*?[")
NETWORK_KEYS = {"model", "architecture"}
PLACEHOLDER = re.compile(r"\{\w*\}")  # where a prompt takes the class's name


def _as_list(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return [value] if isinstance(value, int | float) else value


def _as_prompts(value: Any) -> Any:
    if isinstance(value, bool):
        return ["a photo of a {}."] if value else None
    return [value] if isinstance(value, str) else value


def _as_path(value: Any) -> Any:
    return Path(value).expanduser() if isinstance(value, str | os.PathLike) else value


def _lower(value: Any) -> Any:
    return value.casefold() if isinstance(value, str) else value


Layout = Annotated[Literal["nchw", "nhwc", "rgb", "bgr"], BeforeValidator(_lower)]

ORDERS = ("text", "natural", "numeric", "from-0", "from-1")


def _as_order(value: Any) -> Any:
    if isinstance(value, str) and value not in ORDERS:
        value = [label.strip() for label in value.split(",")]
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple) and len(set(map(str, value))) == len(value) > 1:
        return tuple(map(str, value))
    if value not in ORDERS:
        raise ValueError(f"write {', '.join(ORDERS)}, or each output's label once")
    return value


# How labels go to outputs: by one of the ORDERS, or as each output's label.
ClassOrder = Annotated[str | tuple[str, ...], BeforeValidator(_as_order)]


class ModelSpec(Options):
    """One model's options."""

    model: Any = None
    architecture: str | None = None
    arguments: dict[str, Any] | None = None  # for timm.create_model
    weights: Path | None = None
    mean: Annotated[tuple[float, ...] | None, BeforeValidator(_as_list)] = None
    std: Annotated[tuple[PositiveFloat, ...] | None, BeforeValidator(_as_list)] = None
    size: Size | None = None
    channels: Literal[1, 3] | None = None
    classes: tuple[str, ...] | None = None
    class_order: ClassOrder | None = None
    family: Literal["vit", "mixer", "cnn"] | None = None
    group: str | None = Field(None, exclude=True)  # it changes no record, so names no folder
    weights_key: str | None = None
    output: int | str | None = None
    head: Annotated[Any, BeforeValidator(_as_path)] = None
    prompts: Annotated[tuple[str, ...] | None, BeforeValidator(_as_prompts)] = None
    layout: Annotated[tuple[Layout, ...] | None, Commas] = None
    transform_input: bool | None = None
    draws: int | None = Field(None, gt=0, le=1000, strict=True)
    smoothing: float | None = Field(None, gt=0, le=10, strict=True)  # the deviation of the noise
    surrogate: Any = None
    reference: str | None = None  # the run's model that this one is an export of


def model_specs(models: Any, tables: dict[str, Table], defaults: Table) -> dict[str, ModelSpec]:
    ModelSpec.read({key: defaults[key] for key in defaults.keys() - {"weights"}}, "defaults.")
    merged: dict[str, Table] = {}
    for name, given in _named(models):
        _check_new(name, merged)
        table = tables.get(name, {})
        if given == name and name in tables and (defaults | table).keys() & NETWORK_KEYS:
            given = {}
        merged[name] = table | (dict(given) if isinstance(given, Mapping) else {"model": given})
    named = list(merged)
    merged |= {name: table for name, table in tables.items() if name not in merged}
    if not merged:
        raise BrittleError("The list of models is empty.")

    specs: dict[str, ModelSpec] = {}
    for name, table in merged.items():
        replaced = NETWORK_KEYS if table.keys() & NETWORK_KEYS else set()
        shared = {key: value for key, value in defaults.items() if key not in replaced}
        for member, options in _members(name, shared | table):
            _check_new(member, specs)
            specs[member] = ModelSpec.read(options, f"models.{name}.")
            _check(member, specs[member], set(named) - {name})
    return {name: _as_an_export(name, spec, specs) for name, spec in specs.items()}


def _as_an_export(name: str, spec: ModelSpec, specs: Mapping[str, ModelSpec]) -> ModelSpec:
    """Give an export its original's classes, unless it has its own."""
    if spec.reference is None:
        return spec
    others = [other for other in specs if other != name]
    if spec.reference not in others:
        raise BrittleError(
            f"The 'reference' of {name!r} is {spec.reference!r}, but must name another model of "
            f"the run: {some_of(others) or 'it has none'}."
        )
    original = specs[spec.reference]
    if spec.classes or spec.class_order:
        return spec
    return spec.model_copy(update=original.model_dump(include={"classes", "class_order"}))


def _check_new(name: str, taken: Mapping[str, Any]) -> None:
    if name in taken:
        raise BrittleError(f"Two models are called {name!r}. Name them apart with NAME=MODEL.")


def _check(name: str, spec: ModelSpec, others: set[str]) -> None:
    if not name.strip() or not name.isprintable():
        raise BrittleError(f"{name!r} can't name a model. Write NAME=MODEL in plain text.")
    if spec.group is not None and not (spec.group.strip() and spec.group.isprintable()):
        raise BrittleError(f"{spec.group!r} can't name the group of {name!r}. Use plain text.")
    if (spec.model is None) == (spec.architecture is None):
        raise BrittleError(
            f"The model {name!r} needs either 'model', or 'architecture' with 'weights'."
            + did_you_mean(name, others)
        )
    if spec.architecture and not spec.weights:
        raise BrittleError(f"The model {name!r} has an architecture but no 'weights' file.")
    if spec.arguments and not (spec.architecture or isinstance(spec.model, str | os.PathLike)):
        raise BrittleError(f"The model {name!r} is built already, so it takes no 'arguments'.")
    if (spec.mean is None) != (spec.std is None):
        raise BrittleError(f"The model {name!r} needs both 'mean' and 'std', or neither.")
    if spec.mean and max(spec.mean) > 1:
        raise BrittleError(f"The mean and std of {name!r} are for 0 to 1: divide by 255.")
    if spec.weights_key and not (spec.weights or isinstance(spec.head, Path)):
        raise BrittleError(f"The model {name!r} has a 'weights_key' but no 'weights' file.")
    if spec.prompts is not None and (spec.head is not None or spec.output is not None):
        raise BrittleError(f"The model {name!r} has 'prompts', so it takes no 'head' or 'output'.")
    if spec.prompts is not None and not all(map(PLACEHOLDER.search, spec.prompts or [""])):
        raise BrittleError(
            f"Each of the 'prompts' of {name!r} needs {{}} where the class's name goes, as in "
            '"a photo of a {}."'
        )
    for pair in ({"nchw", "nhwc"}, {"rgb", "bgr"}):
        if pair <= set(spec.layout or ()):
            raise BrittleError(
                f"The 'layout' of {name!r} is {' or '.join(sorted(pair))}, not both."
            )


def _members(name: str, table: Table) -> Iterator[tuple[str, Table]]:
    """Yield the model itself, or a member of its group for each of several weights files."""
    weights = table.get("weights")
    if isinstance(weights, list | tuple):
        if not weights or not all(isinstance(each, str | os.PathLike) for each in weights):
            raise BrittleError(f"The 'weights' of {name!r} must list one or more paths.")
        files = _listed(name, [Path(each).expanduser() for each in weights])
    elif isinstance(weights, str | os.PathLike) and _is_glob(Path(weights)):
        files = _matches(name, Path(weights).expanduser())
    else:
        yield name, table
        return
    stems = Counter(label.with_suffix("") for label in files.values())
    for file, label in files.items():
        short = label.with_suffix("") if stems[label.with_suffix("")] == 1 else label
        yield f"{name}/{short.as_posix()}", {"group": name, **table, "weights": file}


def _is_glob(path: Path) -> bool:
    return not path.exists() and not WILDCARDS.isdisjoint(str(path.relative_to(_folder(path))))


def _folder(path: Path) -> Path:
    """The deepest folder of the path that exists. Brackets in its name are no wildcards."""
    return next((parent for parent in path.parents if parent.is_dir()), Path(path.anchor))


def _matches(name: str, pattern: Path) -> dict[Path, Path]:
    """The files that match, each with its path from the first wildcard on."""
    folder = _folder(pattern)
    try:
        found = sorted(folder.glob(str(pattern.relative_to(folder))))
    except ValueError as error:
        raise BrittleError(f"The 'weights' of {name!r} are no valid pattern. {error}.") from None
    # As in a shell, * passes over hidden files, such as the ._ copies that macOS leaves.
    hidden_too = pattern.name.startswith(".")
    files = [f for f in found if f.is_file() and (hidden_too or not f.name.startswith("."))]
    if not files:
        raise BrittleError(f"No file matches {pattern}, the 'weights' of {name!r}.")
    return {file: file.relative_to(folder) for file in files}


def _listed(name: str, paths: Sequence[Path]) -> dict[Path, Path]:
    """The listed files, each with as much of its path as tells them apart."""
    files = [f for path in paths for f in (_matches(name, path) if _is_glob(path) else [path])]
    for file, count in Counter(file.resolve() for file in files).items():
        if count > 1:
            raise BrittleError(f"The 'weights' of {name!r} list {file} twice.")
    depth = 1
    while len({file.parts[-depth:] for file in files}) < len(files):
        depth += 1
    for file in files:
        if not file.is_file():
            raise BrittleError(f"There is no file {file}, among the 'weights' of {name!r}.")
    return {file: Path(*file.parts[-depth:]) for file in files}


def _named(models: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(models, Mapping):
        yield from ((str(name), model) for name, model in models.items())
    elif models is not None:
        listed = models if isinstance(models, list | tuple) else [models]
        paths = [os.fspath(model) for model in listed if isinstance(model, str | os.PathLike)]
        for model in listed:
            if not isinstance(model, str | os.PathLike):
                yield getattr(model, "__name__", type(model).__name__), model
            elif "=" in (text := os.fspath(model)) and not os.path.exists(text):
                name, _, source = text.partition("=")
                yield name, source
            else:
                yield _short_name(text, paths), text


def _short_name(path: str, paths: Sequence[str]) -> str:
    """Name a model outside the working folder by as little of its path as tells it apart."""
    parts, others = Path(path).parts, [Path(other).parts for other in paths if other != path]
    depth = 1
    while depth < len(parts) and any(other[-depth:] == parts[-depth:] for other in others):
        depth += 1
    return "/".join(parts[-depth:]) if leads_outside(path) else path
