"""`brittle check`."""

from pathlib import Path
from typing import Annotated

import typer

from brittle.cli.flags import Folder, option, switch
from brittle.core.errors import BrittleError

STUDIES = (
    "clean, worst_case (default), certify, union, corruptions, transforms or shifts. "
    "With --against: all."
)


def check(
    folder: Folder,
    min_accuracy: Annotated[
        float | None, option("SHARE", "Fail below this accuracy, such as 0.4.")
    ] = None,
    confident: Annotated[
        bool | None,
        switch("--confident/--no-confident", "Compare the interval (default), or the value."),
    ] = None,
    against: Annotated[
        Path | None, option("DIR", "An earlier run, from which accuracy must not fall.")
    ] = None,
    max_drop: Annotated[
        float | None, option("SHARE", "The fall that --against allows. Default: 0.05.")
    ] = None,
    model: Annotated[list[str] | None, option("NAME", "A model or a group. Default: all.")] = None,
    study: Annotated[
        str | None,
        option("NAME", STUDIES),
    ] = None,
    eps: Annotated[str | None, option("RADII", "Default: every fixed radius of the run.")] = None,
    norm: Annotated[str | None, option("NORM", "Default: every norm, or linf with --eps.")] = None,
    corruption: Annotated[str | None, option("NAME", "Check this one, such as fog.")] = None,
    transform: Annotated[str | None, option("NAME", "Check this transform of your own.")] = None,
    shift: Annotated[str | None, option("NAME", "Check this shifted test set.")] = None,
    slice_: Annotated[
        str | None, option("COLUMN=VALUE", "Only this slice's images.", "--slice")
    ] = None,
    class_name: Annotated[
        str | None, option("NAME", "Only this class's images.", "--class")
    ] = None,
    allow: Annotated[str, option("A,B", "Failed checks to pass, as a failure names them.")] = "",
    config: Annotated[Path | None, option("FILE.toml", "Rules, as [[check]] tables.")] = None,
    as_json: Annotated[bool, switch("--json", "Print the outcome as JSON.")] = False,
    markdown: Annotated[Path | None, option("FILE", "Write a summary for a pull request.")] = None,
) -> None:
    """Exit with 3 unless a run's accuracy is surely high enough, or hasn't fallen. For CI."""
    from brittle.analysis.gate import check_run, output
    from brittle.analysis.gate.checks import Check, MisplacedRule, all_pass
    from brittle.analysis.gate.rules import read_rule, read_rules

    flags = {
        "min_accuracy": min_accuracy,
        "confident": confident,
        "against": against,
        "max_drop": max_drop,
        "model": model or None,
        "study": study,
        "eps": eps or None,
        "norm": norm,
        "corruption": corruption,
        "transform": transform,
        "shift": shift,
        "slice": slice_,
        "class": class_name,
        "allow": allow or None,
    }
    given = {key: value for key, value in flags.items() if value is not None}
    try:
        rules = read_rules(config, given) if config else [read_rule(given)]
        checks = check_run(folder, rules)
    except MisplacedRule as error:
        checks = [Check(result="fail", reason="misplaced", text=str(error))]
    except BrittleError as error:
        if markdown:  # or an earlier pass would stay there
            _write(markdown, output.as_markdown([Check(result="fail", text=str(error))]))
        raise
    typer.echo(output.as_json(checks) if as_json else output.as_lines(checks))
    if markdown:
        _write(markdown, output.as_markdown(checks))
    if not all_pass(checks):
        raise typer.Exit(3)


def _write(file: Path, text: str) -> None:
    try:
        file.write_text(text, encoding="utf-8")
    except OSError as error:
        raise BrittleError(f"Can't write {file}: {error.strerror}.") from error
