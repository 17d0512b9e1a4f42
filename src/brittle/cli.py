"""The command line. Heavy imports wait inside the commands, so that --help is instant."""

import io
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from brittle.errors import BrittleError
from brittle.seeding import keyed_seed

if TYPE_CHECKING:
    from brittle.report.analysis import Analysis
    from brittle.settings import Settings

app = typer.Typer(
    help="Which of your image classifiers breaks first, and how sure is that?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


@app.command()
def compare(
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL]...",
            help="A Hugging Face id or folder, torchvision/NAME or FILE.py:FUNCTION. "
            "NAME=MODEL sets the name shown. Default: a ViT and a ResNet.",
        ),
    ] = None,
    data: Annotated[
        str | None,
        _option(
            "SOURCE", "neurips2017, a folder or a CSV sheet. Default: five sample photographs."
        ),
    ] = None,
    study: Annotated[
        list[str] | None, _option("A,B", "Studies or presets: see `brittle list`. Default: quick.")
    ] = None,
    eps: Annotated[list[str] | None, _option("RADII", "Such as 0.5/255,1/255.")] = None,
    norm: Annotated[str | None, _option("linf|l2", "The radii's norm. Default: linf.")] = None,
    protocol: Annotated[
        str | None, _option("paper", "As in the paper: the last iterate, and one run a radius.")
    ] = None,
    limit: Annotated[int | None, _option("N", "Use a seeded sample of N images.")] = None,
    size: Annotated[
        int | None, _option("PIXELS", "The images' side. Default: the largest model's, else 224.")
    ] = None,
    crop: Annotated[
        float | None, _option("SHARE", "How much of a photograph to keep. Default: 0.875.")
    ] = None,
    set_: Annotated[
        list[str] | None, _option("STUDY.KEY=VALUE", "A study's setting. Repeatable.", "--set")
    ] = None,
    config: Annotated[Path | None, _option("FILE.toml", "Settings and models' options.")] = None,
    seed: Annotated[int | None, _option("S", "Default: 0.")] = None,
    batch_size: Annotated[int | None, _option("B", "Changes speed and memory only.")] = None,
    device: Annotated[str | None, _option("D", "Default: cuda if there is one, else cpu.")] = None,
    out: Annotated[
        Path | None, _option("DIR", "The run folder. Default: one under runs/ for this command.")
    ] = None,
    export: Annotated[
        str | None, _option("exact|png", "Save the examples. A PNG is judged again once rounded.")
    ] = None,
    skip_unreadable: Annotated[
        bool, typer.Option("--skip-unreadable", help="Leave out images that can't be read.")
    ] = False,
    allow_chance: Annotated[
        bool, typer.Option("--allow-chance", help="Go on though clean accuracy is at chance.")
    ] = False,
) -> None:
    """Attack the models on the same images, and write a report. Run it again to resume."""
    from brittle.settings import gather_settings

    settings = gather_settings(
        models or None,
        config,
        dict(map(_assignment, set_ or [])),
        data=data,
        studies=",".join(study) if study else None,
        eps=",".join(eps) if eps else None,
        norm=norm,
        protocol=protocol,
        limit=limit,
        size=size,
        crop=crop,
        seed=seed,
        batch_size=batch_size,
        device=device,
        out=out,
        export=export,
        skip_unreadable=skip_unreadable or None,
        allow_chance=allow_chance or None,
    )
    out = settings.out or _default_folder(settings)
    try:
        from brittle.run import run_comparison

        analysis = run_comparison(settings.model_copy(update={"out": out}), progress=True)
    except KeyboardInterrupt:
        typer.echo(f"Stopped. Finished images are in {out}; the same command resumes.", err=True)
        raise typer.Exit(130) from None
    _show(analysis, out)


@app.command()
def report(folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]) -> None:
    """Rebuild every table, figure and page from a run's records. Loads no model."""
    from brittle.report.analysis import analyse
    from brittle.report.page import write_report
    from brittle.store.files import locked
    from brittle.store.run import RunStore

    if not (folder / "run.json").is_file():
        raise BrittleError(f"{folder} has no run.json. Give the --out folder of a run.")
    with locked(folder) as files:
        store = RunStore(files, str(folder))
        analysis = analyse(store)
        write_report(analysis, store)
    _show(analysis, folder)


@app.command("list")
def list_studies() -> None:
    """Show the studies, their settings and the presets."""
    from brittle.studies import PRESETS, STUDIES

    for name, study in STUDIES.items():
        typer.echo(f"{typer.style(name, bold=True)}: {study.summary}")
        for key, default, meaning in study.settings():
            typer.echo(f"  {f'{name}.{key}={default}':<32}  {meaning}")
        typer.echo()
    for name, studies in PRESETS.items():
        typer.echo(f"{typer.style(name, bold=True)} (preset): {', '.join(studies)}")


def _assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise BrittleError(f"--set {text} has no value. Write it like --set pgd.steps=50.")
    return key.strip(), value.strip()


def _default_folder(settings: "Settings") -> Path:
    """The same command finds its folder again, also with more images or on another device."""
    free = {"limit", "batch_size", "device", "skip_unreadable", "allow_chance"}
    return Path("runs", f"{keyed_seed(repr(settings.model_dump(exclude=free))) >> 31:08x}")


def _show(analysis: "Analysis", folder: Path) -> None:
    from brittle.report.terminal import print_results

    print_results(analysis, Console(highlight=False))
    typer.echo(f"Report: {folder / 'report.html'}")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every terminal has ∞
    try:
        app(prog_name="brittle")
    except BrittleError as error:
        if os.environ.get("BRITTLE_DEBUG"):
            raise
        Console(stderr=True).print(Text.assemble(("Error: ", "red"), str(error)), soft_wrap=True)
        sys.exit(1)
