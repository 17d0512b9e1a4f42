"""The paper's Table 6 and Figure 5: common corruptions, released or generated."""

import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from brittle.config.options import Commas, Options
from brittle.core.errors import BrittleError, did_you_mean, some_of
from brittle.core.records import Description
from brittle.data.cifar_c import condition_reader, released_arrays
from brittle.data.folders import open_folder
from brittle.data.imagenet_c import released_folders
from brittle.data.pixels import ImageSpace, read_image
from brittle.data.source import Item
from brittle.data.stream import THREADS
from brittle.distortions.alexnet import ALEXNET_ERRORS, EXTRA, STANDARD
from brittle.distortions.corruptions import corrupt
from brittle.studies.base import Study, StudyConfig
from brittle.studies.conditions import Generated, cached
from brittle.studies.context import RunContext
from brittle.studies.measurement import Measurement, Shape, ShapedConditions, under_conditions
from brittle.studies.perturbed import Distortion, evaluate
from brittle.studies.task import Task

GROUPS = {"standard": STANDARD, "extra": EXTRA, "all": tuple(ALEXNET_ERRORS)}


class CorruptionOptions(Options):
    names: Annotated[tuple[str, ...], Commas] = Field(
        ("standard",), min_length=1, description="corruptions, or standard (15), extra (4) or all"
    )
    severities: Annotated[tuple[Annotated[int, Field(ge=1, le=5)], ...], Commas] = Field(
        (1, 2, 3, 4, 5), min_length=1, description="from 1 to 5"
    )
    baseline: str = Field(
        "",
        description="alexnet or a model of the run, for mCE; none is AlexNet for ImageNet models",
    )
    frost: str = Field("", description="a folder of frost photographs; none generates a texture")


class CorruptionsStudy(Study):
    summary = (
        "Accuracy under ImageNet-C's corruptions: its released files, or generated on any data."
    )
    options = CorruptionOptions

    def measurements(self, config: StudyConfig) -> list[Measurement]:
        run = config.run
        options = CorruptionOptions.read(config.options, "corruptions.")
        names = _names(options.names)
        wanted = [f"{name}/{level}" for name in names for level in sorted(set(options.severities))]
        view = {"baseline": _baseline(options.baseline, list(run.models))}
        settings: dict[str, Any] = {"names": names, "severities": sorted(set(options.severities))}
        arrays = released_arrays(run.data)
        if folders := arrays or released_folders(run.data):
            present = [condition for condition in wanted if condition in folders]
            if not present or (len(present) < len(wanted) and "names" in config.options):
                missing = [condition for condition in wanted if condition not in folders]
                lacks = "array" if arrays else "folder"
                raise BrittleError(f"{run.data} has no {lacks} for {some_of(missing, 4)}.")
            title = "Released corruptions" if arrays else "ImageNet-C"
            settings = {"conditions": present}
            method = "The released files, as they are."
        else:
            frost, settings["frost"] = _frost(options.frost)
            conditions = {condition: _generated(condition, frost) for condition in wanted}
            title = "Generated corruptions"
            method = "ImageNet-C's recipes, applied to this run's images, and saved as JPEG."
            if "frost" in names and not frost:
                method += " Frost is a generated texture, where ImageNet-C uses photographs."
        description = Description(
            study="corruptions",
            kind="corruptions",
            title=title,
            method=f"{method} A corruption's value is the mean over its severities.",
            view=view,
            settings=settings,
        )
        if folders:
            paths = {condition: folders[condition] for condition in present}
            return [Released(description=description, passes=len(paths), paths=paths)]
        return [Generated(**vars(under_conditions(description, conditions)))]


@dataclass(kw_only=True)
class Released(ShapedConditions):
    paths: dict[str, Path]  # of each condition's folder or array

    def set_shape(self, shape: Shape) -> None:
        space = ImageSpace(shape, 1.0)
        self.use({name: _released(path, name, space) for name, path in self.paths.items()})

    def validate(self, context: RunContext) -> None:
        if not (folders := released_folders(context.reader.source.name)):
            return  # arrays are checked as they are opened
        files = (folders[name] / item.id for name in self.conditions for item in context.items)
        if missing := [str(file) for file in files if not (file.is_file() and file.stat().st_size)]:
            raise BrittleError(
                f"{len(missing)} of ImageNet-C's files are missing or empty: {some_of(missing, 3)}."
                " Unpack them again, or leave out their corruption with --set corruptions.names=..."
            )

    def tasks(self, context: RunContext) -> Iterator[Task]:
        held = 4 * len(self.conditions) * context.settings.distributed
        for model in context.models:
            for items, _ in context.pending(self.description, model, held=held):
                yield self.task(model, items)

    def load(self, context: RunContext, task: Task) -> Task:
        task = super().load(context, task)
        if not context.settings.distributed:
            return task
        perturb = cached(self.conditions, {})
        for _ in perturb(task, task.samples, torch.empty(len(task.samples))):
            pass  # the files are read here, since a worker may not have them
        return replace(task, run=partial(evaluate, perturb))


def _names(written: Sequence[str]) -> list[str]:
    asked = {name for word in written for name in GROUPS.get(word.casefold(), [word.casefold()])}
    if unknown := asked - ALEXNET_ERRORS.keys():
        name = min(unknown)
        hint = did_you_mean(name, ALEXNET_ERRORS) or f" They are: {', '.join(ALEXNET_ERRORS)}."
        raise BrittleError(f"There is no corruption {name!r}.{hint}")
    return [name for name in ALEXNET_ERRORS if name in asked]


def _baseline(name: str, models: list[str]) -> str:
    if name and name not in models and name.casefold() != "alexnet":
        raise BrittleError(
            f"corruptions.baseline is {name!r}, but must be alexnet or a model of this command."
            + did_you_mean(name, ["alexnet", *models])
        )
    return name if name in models else name.casefold()


def _frost(folder: str) -> tuple[list[Tensor], str]:
    """Read the frost photographs, and return them with their digest."""
    from torchvision.transforms.functional import to_tensor

    if not folder:
        return [], "generated"
    images = [read_image(Path(str(i.place))) for i in open_folder(Path(folder).expanduser()).items]
    digest = hashlib.sha256(b"".join(image.tobytes() for image in images))
    return [to_tensor(image) for image in images], digest.hexdigest()[:16]


def _generated(condition: str, frost: list[Tensor]) -> Distortion:
    name, _, severity = condition.partition("/")
    return lambda _items, pixels, seeds: corrupt(pixels, name, int(severity), seeds, frost)


def _released(path: Path, condition: str, space: ImageSpace) -> Distortion:
    row = condition_reader(path, condition) if path.is_file() else None

    def read(items: Sequence[Item], clean: Tensor, _seeds: Tensor) -> Tensor:
        if row:
            return torch.stack([space.pixels(row(item)) for item in items]).to(clean)
        with ThreadPoolExecutor(THREADS) as threads:
            images = threads.map(lambda item: space.pixels(read_image(path / item.id)), items)
            return torch.stack(list(images)).to(clean)

    return read
