"""`brittle.compare` and `brittle.load`, and the `Results` that they return."""

import io
import os
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import pandas as pd
from rich.console import Console

from brittle.analysis.analyse import Analysis, analyse
from brittle.analysis.decision import verdict
from brittle.analysis.failures import failure_table
from brittle.analysis.metrics import headline_metrics
from brittle.analysis.scorecard import scorecard
from brittle.analysis.slices import slice_table
from brittle.config.options import split_commas
from brittle.config.settings import Settings, gather_settings
from brittle.core.errors import BrittleError, listed, some_of
from brittle.report.methods import methods
from brittle.report.page import notebook_html
from brittle.report.terminal import print_results
from brittle.runner.comparison import run_comparison
from brittle.store.files import DiskFiles
from brittle.store.run import RunStore

ARGUMENTS = {"study": "studies", "set": "settings", "shift": "shifts", "transform": "transforms"}


class Results:
    """A run's results. It prints as the terminal's tables, and displays itself in a notebook."""

    def __init__(self, analysis: Analysis) -> None:
        if not isinstance(analysis, Analysis):
            raise BrittleError("To open a finished run, call brittle.load(folder).")
        self._analysis = analysis

    @property
    def summary(self) -> pd.DataFrame:
        """Every value with its 95% interval, as in summary.csv."""
        return self._analysis.summary.copy()

    @property
    def slices(self) -> pd.DataFrame:
        """Each headline figure for each slice and class, as in slices.csv."""
        return slice_table(self._analysis)

    @property
    def failures(self) -> pd.DataFrame:
        """The wrong answers, by the images' and the classes' names, as in failures.csv."""
        empty, *parts = failure_table(self._analysis)
        return pd.concat(parts or [empty], ignore_index=True)

    @property
    def records(self) -> pd.DataFrame:
        """One row for each image and measurement."""
        return self._analysis.records.whole()

    @property
    def comparisons(self) -> pd.DataFrame:
        """The paired tests between models, as in comparisons.csv."""
        return self._analysis.comparisons.copy()

    @property
    def groups(self) -> pd.DataFrame:
        """The tests between groups of models, as in groups.csv. It is empty if there are none."""
        return self._analysis.group_comparisons.copy()

    @property
    def scorecard(self) -> pd.DataFrame:
        """A row for each model or group, with all that was measured, as in scorecard.csv."""
        return scorecard(self._analysis).frame()

    @property
    def checks(self) -> pd.DataFrame:
        """Every check of every model, with what it measured, as in tables/checks.md.

        `outcome` is `passed`, `remedied` or `failed`. A failed check withholds the figures that
        rest on it, and `setting` then says what decides it, if anything does.
        """
        return self._analysis.trust.frame()

    @property
    def metrics(self) -> dict[str, float]:
        """Each model's headline figures by name, for a training logger.

        A key is MODEL/STUDY/NORM/RADIUS/METRIC, without the parts that don't apply. Accuracies are
        shares, and a radius of 8/255 is written 8_255. A figure that is withheld, or has no finite
        value, is left out.

        Example:
            >>> brittle.compare({"net": net}, (images, labels), eps="8/255").metrics
            {'net/clean/accuracy': 0.94, 'net/worst_case/linf/8_255/accuracy': 0.41}
        """
        return headline_metrics(self._analysis)

    @property
    def verdict(self) -> str:
        """The answer in plain words, a line for each ranking, the choice, and the weak spots."""
        return "\n".join(verdict(self._analysis))

    @property
    def methods(self) -> str:
        """A paragraph that states what was run, as in methods.txt."""
        return methods(self._analysis)

    @property
    def notes(self) -> list[str]:
        """Which figures are withheld and why, and what else to know of the run."""
        return [str(note) for note in self._analysis.notes]

    def __repr__(self) -> str:
        text = io.StringIO()
        console = Console(file=text, width=100, force_jupyter=False, color_system=None)
        print_results(self._analysis, console)
        return text.getvalue()

    def _repr_html_(self) -> str:
        return notebook_html(self._analysis)


def compare(
    models: Any = None,
    data: Any = None,
    studies: str | Sequence[str] | None = None,
    *,
    attacks: Mapping[str, Callable[..., Any]] | None = None,
    by: str | Sequence[str] | None = None,
    shifts: Mapping[str, Any] | None = None,
    transforms: Mapping[str, Any] | None = None,
    eps: float | str | Sequence[float | str] | Mapping[str, Any] | None = None,
    norm: str | Sequence[str] | None = None,
    target: str | int | None = None,
    protocol: str | None = None,
    limit: int | None = None,
    time: str | float | timedelta | None = None,
    until_decided: bool | None = None,
    margin: float | None = None,
    size: int | str | tuple[int, int] | None = None,
    crop: float | None = None,
    squash: bool | None = None,
    alpha: str | None = None,
    exif: str | None = None,
    class_order: str | Sequence[str | int] | None = None,
    settings: Mapping[str, Any] | None = None,
    config: str | os.PathLike[str] | None = None,
    seed: int | None = None,
    batch_size: int | None = None,
    device: Any = None,
    precision: str | None = None,
    compile: bool | None = None,
    workers: int | None = None,
    cluster: str | None = None,
    out: str | os.PathLike[str] | None = None,
    export: str | bool | None = None,
    no_pictures: bool | None = None,
    split: str | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    data_layout: str | None = None,
    bit_depth: int | None = None,
    skip_unreadable: bool | None = None,
    allow_chance: bool | None = None,
    restrict_classes: bool | None = None,
    progress: bool = True,
) -> Results:
    """Measure the models on the same images, and say which breaks first.

    Args:
        models: One model, a list, or a dict by name. A model is a name as on the command line or
            an `nn.Module`. In the dict it may be options: `{"mine": {"model": net, "size": 32}}`.
        data: A path, a Hub dataset's id, `"neurips2017"`, a `Dataset` or `DataLoader`, or tensors
            from 0 to 1 as `(images, labels)`.
        studies: Names of studies or presets. The default is `quick`, and with `data`, `strong` too.
        attacks: Your own attacks by name. Each is `attack(model, images, labels, eps) -> images`,
            or a subclass of `FixedEpsilonAttack` or `MinimizationAttack`.
        by: Columns of the data to slice by. The default is those that have few values.
        shifts: Further test sets by name, each given as `data` is.
        transforms: Your own corruptions by name. Each is a function from a batch of pixels to a
            batch, or a torchvision transform.
        eps: Radii in pixel units, as numbers or as text such as `"8/255"`, or `"auto"`. For
            several norms, a dict: `{"linf": "8/255", "l2": 0.5}`.
        target: A class for the attacks to aim at, or `"random"`, `"runner-up"` or `"least-likely"`.
        time: Run as many images as fit in this time, such as `"30min"`. A number is seconds.
        until_decided: Add images until each comparison has a winner, or its two models are known
            to be within `margin` of each other in accuracy. That is 0.02 by default.
        settings: Studies' own settings, such as `{"pgd.steps": 50}`.
        out: The run folder, which a second call resumes. Without it nothing is written.
        export: Save the adversarial examples in `out`: True or `"exact"`, or `"png"`.
        progress: Whether to show progress on standard error.

    The other arguments are the flags of `brittle compare`. An argument left as None takes its
    value from `config`, or else its default.

    Raises:
        BrittleError: For input that can't be used. The message names the cause and the fix.
    """
    flags = {key: value for key, value in locals().items() if key in Settings.model_fields}
    flags["device"] = None if device is None else str(device)
    flags["export"] = "exact" if export is True else export or None
    try:
        gathered = gather_settings(flags.pop("models"), config, settings, **flags)
        analysis = run_comparison(gathered, progress)
    except BrittleError as error:
        error.args = (_for_python(str(error)),)
        raise
    return _with_warnings(analysis)


def _for_python(message: str) -> str:
    """Add the argument of `compare` for each flag in a message that is spelt otherwise."""
    arguments = {}
    for flag in re.findall(r"(?<![\w-])--([a-z][a-z-]*)", message):
        key = ARGUMENTS.get(flag, flag.replace("-", "_"))
        if key in Settings.model_fields or key == "settings":
            is_switch = key != "settings" and Settings.model_fields[key].annotation is bool
            if is_switch or key != flag:
                arguments[f"--{flag}"] = f"{key}=True" if is_switch else key
    said = listed([f"{flag} is {argument}" for flag, argument in arguments.items()])
    return f"{message} In Python, {said}." if said else message


def load(folder: str | os.PathLike[str], by: str | Sequence[str] = ()) -> Results:
    """Read a finished run's results. It loads no model and no data, and writes nothing.

    Args:
        folder: The run folder, as it was given to `out=` or `--out`.
        by: Columns of the data to slice by, in place of those of the run's own command.

    Raises:
        BrittleError: If the folder holds no run, or one that is damaged or unfinished.

    Example:
        >>> brittle.load("runs/today").metrics["net/clean/accuracy"]
        0.94
    """
    path = Path(folder).expanduser()
    if not (path / "run.json").is_file():
        inside = sorted(str(file.parent) for file in path.glob("*/run.json"))
        advice = "Give the folder that a run wrote with out= or --out."
        if inside:
            advice = f"Give one of the runs inside it: {some_of(inside)}."
        raise BrittleError(f"{folder} is not a run folder, since it has no run.json. {advice}")
    analysis = analyse(RunStore(DiskFiles(path), str(folder)), by=split_commas(by))
    if any(note.gap == "unfinished" for note in analysis.notes):
        raise BrittleError(
            f"{folder} is unfinished. Run its command again to finish it, or see what it has so "
            "far with brittle report."
        )
    return _with_warnings(analysis)


def _with_warnings(analysis: Analysis) -> Results:
    # A script that reads only the summary must still hear of a problem with its input.
    for note in analysis.notes:
        if note.model or note in analysis.manifest.data.notes:
            warnings.warn(str(note), stacklevel=3)
    return Results(analysis)
