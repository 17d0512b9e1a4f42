"""The command line. Heavy imports wait inside the commands, so that --help is instant."""

import atexit
import gc
import io
import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from brittle.cli import flags
from brittle.cli.check import check
from brittle.cli.dry_run import show, show_estimate
from brittle.core.aliases import ALIASES
from brittle.core.errors import BrittleError
from brittle.core.naming import printable
from brittle.core.seeding import keyed_seed

if TYPE_CHECKING:
    from brittle.analysis.analyse import Analysis
    from brittle.config.settings import Settings

app = typer.Typer(
    help="Which of your image classifiers breaks first, and how sure is that?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
Repeated = list[str] | None  # a flag that may be given several times
# These may change when a run is resumed, so they are no part of its default folder's name.
MAY_CHANGE = {"limit", "batch_size", "device", "precision", "compile", "workers", "cluster"}
MAY_CHANGE |= {"skip_unreadable", "allow_chance", "by", "time", "until_decided", "margin"}
DEMO_FOLDER = Path("runs/demo")
ONE_RECIPE = "Use the packaged CNNs, ViTs and Mixers, on Fashion-MNIST."


def _version(asked: bool) -> None:
    if asked:
        typer.echo(f"brittle {version('brittle')}")
        raise typer.Exit()


VERSION = typer.Option("--version", help="Show the version.", callback=_version, is_eager=True)


@app.callback()
def _options(_: Annotated[bool, VERSION] = False) -> None: ...


@app.command()
@flags.shared
def compare(dry_run: flags.DryRun = False, **given: Any) -> None:
    """Attack the models on the same images, and write a report. Run it again to resume.

    By default: a ViT and a ResNet, five sample photographs, and FGSM and quick PGD. With --data,
    the strong study runs too.
    """
    started, settings = monotonic(), _settings(**given)
    out = settings.out or _default_folder(settings)
    if dry_run:
        show_estimate(settings, out)
        return
    with _resumable(out):
        from brittle.runner.comparison import run_comparison

        here = settings.model_copy(update={"out": out})
        analysis = run_comparison(here, progress=True, started=started)
    _show(analysis, out)


@app.command()
def demo(
    out: Annotated[Path, flags.option("DIR", "The run folder. Default: runs/demo.")] = DEMO_FOLDER,
) -> None:
    """Compare the CNNs, ViTs and Mixers that come with Brittle. It downloads nothing."""
    with _resumable(out):
        from brittle.paper.one_recipe.experiment import demo_settings
        from brittle.runner.comparison import run_comparison

        analysis = run_comparison(demo_settings(out), progress=True)
    _show(analysis, out)


@app.command()
@flags.shared
def paper(
    imagenet: Annotated[Path | None, flags.option("DIR", "ImageNet's validation set.")] = None,
    imagenet_c: Annotated[Path | None, flags.option("DIR", "The released ImageNet-C.")] = None,
    dry_run: flags.DryRun = False,
    one_recipe: Annotated[bool, flags.switch("--one-recipe", ONE_RECIPE)] = False,
    **given: Any,
) -> None:
    """Run the experiments of Benz et al., and set each value beside the published one.

    By default: its ten checkpoints, the NeurIPS-2017 images, all its studies and its protocol.
    """
    started = monotonic()
    if one_recipe and (imagenet or imagenet_c):
        raise BrittleError("--one-recipe brings its own images. Leave out ImageNet and ImageNet-C.")
    from brittle.paper.estimate import estimate_paper
    from brittle.paper.one_recipe.experiment import MODELS
    from brittle.paper.plan import plan_one_recipe, plan_paper
    from brittle.paper.run import run_paper

    settings = _settings(**given, default_models=MODELS if one_recipe else list(ALIASES))
    plan = plan_one_recipe(settings) if one_recipe else plan_paper(settings, imagenet, imagenet_c)
    if dry_run:
        show(estimate_paper(plan, settings), settings)
        return
    for line in plan.left_out:
        typer.echo(line, err=True)
    usual = Path("runs", "one-recipe" if one_recipe else "paper")
    with _resumable(out := (settings.out or usual).expanduser()):
        unfitted = run_paper(plan, settings, out, started)
        report(out)
    if unfitted:
        typer.echo(
            f"These didn't fit in the time, and need a longer --time: {', '.join(unfitted)}."
        )


@app.command()
def report(folder: flags.Folder, by: Annotated[Repeated, flags.BY] = None) -> None:
    """Rebuild every table, figure and page from a run's records. Loads no model."""
    from brittle.analysis.analyse import analyse
    from brittle.config.options import split_commas
    from brittle.paper.evidence import gather_evidence, read_paper
    from brittle.paper.page import print_paper, reproduce, write_paper
    from brittle.report.page import write_report
    from brittle.store.files import locked
    from brittle.store.run import PAPER_FILE, RunStore

    if not any((folder / name).is_file() for name in ("run.json", PAPER_FILE)):
        raise BrittleError(f"{folder} has no run.json. Give the --out folder of a run.")
    with locked(folder) as files:
        store = RunStore(files, str(folder))
        if record := read_paper(store):
            write_paper(reproduction := reproduce(gather_evidence(folder, record)), store)
            print_paper(reproduction, Console(highlight=False))
            typer.echo(f"Report: {folder / 'report.html'}")
        else:
            write_report(analysis := analyse(store, by=split_commas(",".join(by or ()))), store)
            _show(analysis, folder)


app.command()(check)


@app.command("list")
def list_studies() -> None:
    """Show the studies, their settings, the presets and the model aliases."""
    from brittle.paper.toy.settings import ToySettings
    from brittle.studies import PRESETS, STUDIES
    from brittle.studies.base import settings_of

    entries = [(name, study.summary, study.settings()) for name, study in STUDIES.items()]
    toy = "Networks that learn two stripes; brittle paper only."
    entries.append(("toy", toy, settings_of(ToySettings)))
    for name, summary, settings in entries:
        typer.echo(f"{typer.style(name, bold=True)}: {summary}")
        for key, default, meaning in settings:
            typer.echo(f"  {f'{name}.{key}={default}':<32}  {meaning}")
        typer.echo()
    for name, studies in PRESETS.items():
        typer.echo(f"{typer.style(name, bold=True)} (preset): {', '.join(studies)}")
    typer.echo("Each sets pgd.quick=true, whose records are named pgd_quick.\n")
    for name, alias in ALIASES.items():
        source = "Google's .npz file" if alias.architecture else alias.source
        typer.echo(f"{typer.style(name, bold=True)} (model): the paper's {alias.title}, {source}")


def _settings(
    set_: Repeated,
    study: Repeated,
    eps: Repeated,
    norm: Repeated,
    by: Repeated,
    shift: Repeated,
    transform: Repeated,
    verbose: bool | None,
    **others: Any,
) -> "Settings":
    from brittle.config.settings import gather_settings

    if verbose:
        logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X")
        logging.getLogger("brittle").setLevel(logging.INFO)
    repeated = {"studies": study, "eps": eps, "norm": norm, "by": by}
    lists: dict[str, Any] = {key: ",".join(its) for key, its in repeated.items() if its}
    lists |= {"shifts": _named("shift", shift), "transforms": _named("transform", transform)}
    overrides = dict(map(_assignment, set_ or []))
    return gather_settings(others.pop("models") or None, overrides=overrides, **(others | lists))


@contextmanager
def _resumable(out: Path) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        typer.echo(f"Stopped. Finished images are in {out}; the same command resumes.", err=True)
        raise typer.Exit(130) from None


def _assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise BrittleError(f"--set {text} has no value. Write it like --set pgd.steps=50.")
    return key.strip(), value.strip()


def _named(flag: str, given: Repeated) -> dict[str, str] | None:
    named: dict[str, str] = {}
    for name, equals, value in (text.partition("=") for text in given or ()):
        if not (equals and value):
            form = "DATA" if flag == "shift" else "FILE.py:FUNCTION"
            raise BrittleError(f"Write --{flag} as NAME={form}, not as {name}{equals}.")
        if name.strip() in named:
            raise BrittleError(f"Two {flag}s are called {name!r}. Name them apart.")
        named[name.strip()] = value
    return named or None


def _default_folder(settings: "Settings") -> Path:
    """Name the folder by a hash of the settings that differ from their defaults."""
    named = settings.model_dump(exclude=MAY_CHANGE, exclude_defaults=True)
    text = json.dumps(named, sort_keys=True, default=str)
    return Path("runs", f"{keyed_seed(text) >> 31:08x}")


def _show(analysis: "Analysis", folder: Path) -> None:
    from brittle.report.terminal import print_results

    print_results(analysis, Console(highlight=False))
    typer.echo(f"Report: {folder / 'report.html'}")


def main() -> None:
    atexit.register(gc.freeze)  # or Python spends seconds on the libraries' objects as it ends
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every terminal has ∞
    try:
        app(prog_name="brittle")
    except BrittleError as error:
        if os.environ.get("BRITTLE_DEBUG"):
            raise
        message = Text.assemble(("Error: ", "red"), printable(str(error)))
        Console(stderr=True).print(message, soft_wrap=True)
        sys.exit(1)
