"""Progress with a time estimate: a live bar on a terminal, and plain lines in a log."""

import time
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.table import Column

from brittle.studies.task import Cost

LOG_EVERY = 30  # seconds
TRUST_GUESS_FOR = 60  # seconds of real work that weigh as much as the first guess


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    if seconds < 5400:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 3 * 86400 else f"{seconds / 86400:,.0f} days"


@dataclass
class Counter:
    unit: str
    total: int = 0
    done: int = 0
    begun: bool = False


class Display:
    def __init__(self, enabled: bool) -> None:
        self.console = Console(stderr=True, quiet=not enabled, markup=False, highlight=False)
        self.live = enabled and (self.console.is_terminal or self.console.is_jupyter)
        self.bar = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False, table_column=Column(overflow="fold")),
            BarColumn(bar_width=20),
            console=self.console,
            transient=True,
            disable=not self.live,
            refresh_per_second=4,
        )
        self.row = self.bar.add_task("", total=None)
        self.title, self.scope = "", "all"  # the scope of the time that is left
        self.counters: dict[str, Counter] = {}
        self.expected = self.done = 0.0
        self.started = self.logged = time.monotonic()

    def __enter__(self) -> Self:
        if self.live:
            self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.live:
            self.bar.stop()

    def status(self, text: str) -> None:
        self.bar.update(self.row, description=text)
        if not self.live:
            self.console.print(text, soft_wrap=True)
            self.logged = time.monotonic()

    def say(self, text: str) -> None:
        """Print a line that stays on the screen."""
        self.console.print(text, soft_wrap=True)

    def warn(self, text: str) -> None:
        """Say something that the user must learn of, even with progress turned off."""
        if self.console.quiet:
            warnings.warn(text, stacklevel=2)
        else:
            self.console.print(text, soft_wrap=True)

    def expect(self, work: Iterable[tuple[Cost, float]]) -> None:
        """Set the work that is left, as each task's cost and its seconds for one image or step."""
        self.counters, self.expected, self.done = {}, 0.0, 0.0
        for (title, count, _, unit), seconds_each in work:
            self.counters.setdefault(title, Counter(unit)).total += count
            self.expected += count * seconds_each
        self.started = time.monotonic()
        self.bar.update(self.row, total=self.expected)

    def advance(self, title: str, finished: int, seconds_each: float) -> None:
        counter = self.counters[title]
        first, counter.begun, self.title = not counter.begun, True, title
        counter.done += finished
        self.done += finished * seconds_each
        self.bar.update(self.row, completed=self.done)
        if first or self.live or time.monotonic() - self.logged >= LOG_EVERY:
            self.status(self._line())

    def _line(self) -> str:
        elapsed = time.monotonic() - self.started
        pace = (elapsed + TRUST_GUESS_FOR) / (self.done + TRUST_GUESS_FOR)
        counter = self.counters[self.title]
        return (
            f"{self.title}: {counter.done}/{counter.total} {counter.unit}, "
            f"about {duration(pace * (self.expected - self.done))} left in {self.scope}"
        )
