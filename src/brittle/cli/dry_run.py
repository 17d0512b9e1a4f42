"""`brittle compare --dry-run`."""

import sys
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from brittle.config.settings import Settings


def show_estimate(settings: "Settings", out: Path) -> None:
    started = perf_counter()
    from brittle.runner.estimate import estimate

    importing = perf_counter() - started  # a real run pays for this too
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True  # beside a user's model file
    try:
        found = estimate(settings, out, progress=True)
    finally:
        sys.dont_write_bytecode = before

    for line in replace(found, overhead=found.overhead + importing).lines():
        typer.echo(line)
    if settings.distributed:
        typer.echo("That is for one process here. The workers weren't started or checked.")
