"""What a run is asked to do, merged from arguments and a TOML file."""

import os
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt

from brittle.config.models import ClassOrder, ModelSpec, model_specs
from brittle.config.options import Commas, Options
from brittle.config.threats import is_auto, threat_settings
from brittle.core import limits
from brittle.core.decoding import Alpha, Exif
from brittle.core.errors import BrittleError, gist
from brittle.core.naming import is_dataset_id
from brittle.core.radii import Norm
from brittle.core.resizing import Size

DEFAULT_MODELS = ("google/vit-base-patch16-224", "timm/resnet50.a1_in1k")
PATH_KEYS = {"data", "out", "weights", "head", "model", "surrogate", "saved", "frost"}
TABLES = ("eps", "shifts", "transforms")  # in a settings file; the other tables are studies'
DataLayout = Literal["nchw", "nhwc", "nhw"]


def _plain_names(named: dict[str, Any]) -> dict[str, Any]:
    for name in named:
        if not (name.strip() and name.isprintable()):
            raise BrittleError(f"{name!r} can't name a shift or a transform. Use plain text.")
    return named


def _seconds(given: Any) -> Any:
    """Read a time that is written with its unit. A number is seconds."""
    if not isinstance(given, bool | str | timedelta):
        return given
    from pandas import Timedelta  # slow to import

    with suppress(ValueError, OverflowError):
        if (seconds := Timedelta(str(given)).total_seconds()) >= 1:  # bare digits are nanoseconds
            return seconds
    raise BrittleError(f"Write --time with its unit, as in 90s, 30min or 2h, not as {given}.")


Named = Annotated[dict[str, Any], AfterValidator(_plain_names)]


class ShiftSpec(Options):
    """A shifted test set, with the settings that say how to read it."""

    data: Any
    split: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    data_layout: DataLayout | None = None


class Settings(Options):
    models: dict[str, ModelSpec]
    data: Any = None
    studies: Annotated[tuple[str, ...], Commas] = ("quick",)
    eps: Any = None
    norm: Norm = "linf"
    protocol: Literal["default", "paper"] = "default"
    limit: PositiveInt | None = None
    time: Annotated[float | None, BeforeValidator(_seconds)] = Field(None, gt=0)
    until_decided: bool = False
    margin: float | None = Field(None, gt=0, lt=1)
    size: Size | None = None
    crop: float | None = Field(None, ge=0.1, le=1)
    squash: bool = False
    alpha: Alpha | None = None
    exif: Exif | None = None
    class_order: ClassOrder | None = None
    seed: int = 0
    batch_size: PositiveInt | None = None
    device: str | None = None
    precision: Literal["auto", "fp32", "fp16", "bf16"] = "auto"
    compile: bool | None = None
    workers: PositiveInt | None = None
    cluster: str | None = None
    out: Path | None = None
    export: Literal["exact", "png"] | None = None
    attacks: dict[str, Any] = Field(default_factory=dict)
    by: Annotated[tuple[str, ...], Commas] = ()
    shifts: Named = Field(default_factory=dict)
    transforms: Named = Field(default_factory=dict)
    no_pictures: bool = False
    split: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    data_layout: DataLayout | None = None
    bit_depth: int | None = Field(None, ge=1, le=16)
    skip_unreadable: bool = False
    allow_chance: bool = False
    restrict_classes: bool = False
    study_settings: dict[str, dict[str, Any]] = Field(default_factory=dict)
    # Studies' radii in the settings file, which --eps replaces only where it reaches.
    file_eps: dict[str, Any] = Field(default_factory=dict)
    threats: dict[str, Any] = Field(default_factory=dict)  # each norm's radii, if it has several
    target: Annotated[str, BeforeValidator(str)] = ""

    @property
    def radii(self) -> dict[str, Any]:
        """The radii of each of the run's norms, as the user wrote them."""
        return self.threats or {self.norm: self.eps}

    @property
    def auto_norms(self) -> list[str]:
        return [norm for norm, eps in self.radii.items() if is_auto(eps)]

    def with_radii(self, changed: Mapping[str, Any]) -> "Settings":
        radii = self.radii | dict(changed)
        return self.model_copy(update={"eps": radii[self.norm], "threats": self.threats and radii})

    def in_each_norm(self) -> list["Settings"]:
        each = [self.model_copy(update={"norm": n, "eps": eps}) for n, eps in self.threats.items()]
        return each or [self]

    @property
    def files(self) -> list[Path]:
        """The files and folders that the settings name."""
        shifts = [s.get("data") if isinstance(s, Mapping) else s for s in self.shifts.values()]
        tables = [*map(vars, self.models.values()), *self.study_settings.values()]
        named = [self.data, *shifts, *(table.get(key) for table in tables for key in PATH_KEYS)]
        texts = (os.fspath(each) for each in named if isinstance(each, str | os.PathLike))
        return [Path(text).expanduser() for text in texts]

    @property
    def in_blocks(self) -> bool:
        """Whether the number of images is found as the run goes."""
        return bool(self.time or self.until_decided)

    @property
    def distributed(self) -> bool:
        return bool(self.workers or self.cluster)


def gather_settings(
    models: Any = None,
    config: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    default_models: Any = DEFAULT_MODELS,
    **arguments: Any,
) -> Settings:
    """Arguments that are not None win over the file. `overrides` has keys like 'pgd.steps'."""
    values = read_config(Path(config)) if config is not None else {}
    values.pop("check", None)  # the rules of `brittle check`
    tables, defaults = values.pop("models", {}), values.pop("defaults", {})
    of_studies = [key for key, it in values.items() if isinstance(it, dict) and key not in TABLES]
    studies = {key: values.pop(key) for key in of_studies}
    file_eps = {name: table["eps"] for name, table in studies.items() if "eps" in table}
    for key in ("eps", "norm", "target"):
        if arguments.get(key) is not None:
            for table in studies.values():
                table.pop(key, None)
    for key, value in (overrides or {}).items():
        study, dot, setting = key.partition(".")
        if not dot:
            raise BrittleError(f"Write the setting {key!r} as STUDY.KEY, such as pgd.steps.")
        studies.setdefault(study, {})[setting] = value
    for key in ("shifts", "transforms"):  # those of the command join those of the file
        if isinstance(arguments.get(key), Mapping) and isinstance(values.get(key), dict):
            arguments[key] = values[key] | dict(arguments[key])
    values |= {key: value for key, value in arguments.items() if value is not None}
    values |= threat_settings(values.get("norm"), values.get("eps"))
    models = default_models if models is None and not tables else models
    specs = model_specs(models, tables, defaults)
    values |= {"models": specs, "study_settings": studies, "file_eps": file_eps}
    settings = Settings.read(values)
    if settings.margin and not settings.until_decided:
        raise BrittleError("--margin says when --until-decided may stop. Give that as well.")
    return settings


def read_config(path: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(limits.read_text(path, limits.SETTINGS_MB))
    except UnicodeDecodeError:
        raise BrittleError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise BrittleError(
            f"{path} is not valid TOML: {error}. Text needs straight quotes, as in "
            'eps = ["1/255"], and a path needs / for \\.'
        ) from None
    except (OSError, RecursionError) as error:
        raise BrittleError(f"Can't read the settings in {path}. {gist(error)}") from None
    if not values:
        raise BrittleError(f"{path} holds no settings. Is it the right file?")
    if {"study", "studies"} <= values.keys():
        raise BrittleError(f"{path} has both 'study' and 'studies'. Keep one.")
    if isinstance(values.get("model"), dict):
        raise BrittleError(f"In {path}, write a model's table as [models.NAME].")
    if "study" in values:
        values["studies"] = values.pop("study")
    tables = values.get("models", {})
    if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
        raise BrittleError(f'In {path}, give each model a table: [models.NAME] with model = "...".')
    if not isinstance(defaults := values.get("defaults", {}), dict):
        raise BrittleError(f"In {path}, write the models' shared options under [defaults].")
    options = {f"models.{name}": table for name, table in tables.items()} | {"defaults": defaults}
    for name, table in options.items():
        if strays := table.keys() & Settings.model_fields.keys() - ModelSpec.model_fields.keys():
            raise BrittleError(
                f"In {path}, {min(strays)!r} fell into [{name}]. Move it to the top."
            )
    studies = [t for n, t in values.items() if n not in ("models", *TABLES) and isinstance(t, dict)]
    for table in (values, *tables.values(), *studies):
        _anchor_paths(table, path.parent)
    for key, read_as in (("shifts", "data"), ("transforms", "model")):
        named = values[key] if isinstance(values.get(key), dict) else {}
        for name, given in named.items():
            _anchor_paths(
                table := given if isinstance(given, dict) else {read_as: given}, path.parent
            )
            named[name] = table if table is given else table[read_as]
    return values


def _anchor_paths(table: dict[str, Any], folder: Path) -> None:
    """Resolve relative paths against the settings file's folder, not the working directory."""

    def anchored(key: str, value: Any) -> Any:
        if not isinstance(value, str) or not value:
            return value
        path = folder / Path(value).expanduser()
        if key in ("model", "surrogate"):
            is_name = not (".py:" in value or value.endswith(".onnx") or path.exists())
        else:
            is_name = key == "data" and (value == "neurips2017" or is_dataset_id(value, folder))
        return value if is_name else str(path)

    for key in table.keys() & PATH_KEYS:
        if key == "weights" and isinstance(table[key], list):
            table[key] = [anchored(key, each) for each in table[key]]
        elif key == "surrogate" and isinstance(table[key], dict):
            _anchor_paths(table[key], folder)
        else:
            table[key] = anchored(key, table[key])
