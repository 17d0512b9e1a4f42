"""`--dry-run`."""

import shlex
import sys
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from brittle.config.settings import Settings
    from brittle.runner.forecast import Estimate

LONG = 3600  # seconds


def show_estimate(settings: "Settings", out: Path) -> None:
    started = perf_counter()
    from brittle.runner.estimate import estimate

    importing = perf_counter() - started  # a real run pays for this too
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True  # beside a user's model file
    try:
        found = estimate(settings, out, progress=True)
    finally:
        sys.dont_write_bytecode = before

    show(replace(found, overhead=found.overhead + importing), settings)


def show(found: "Estimate", settings: "Settings") -> None:
    for line in found.lines():
        typer.echo(line)
    if settings.distributed:
        typer.echo("That is for one process here. The workers weren't started or checked.")
    if settings.in_blocks:
        flag = "--time" if settings.time else "--until-decided"
        typer.echo(f"That is for all the images. With {flag}, the run may stop sooner.")
    if found.seconds > LONG and not settings.time:
        words = [word for word in sys.argv[1:] if word != "--dry-run"]
        typer.echo("For a report on as many images as fit in half an hour, run:")
        typer.echo(f"  {shlex.join(['brittle', *words, '--time', '30min'])}")
