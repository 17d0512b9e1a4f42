"""What a dry run finds, and how it is printed."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from brittle.core.naming import printable
from brittle.runner.progress import duration

OVERHEAD = "Loading, checks and the report"


class Work(NamedTuple):
    """A part of a command's work, such as one study on one model."""

    title: str
    total: int
    unit: str
    seconds: float
    timed: int = 0  # how many of `total` were run
    rough: bool = False  # the time of a search rests on its usual count of passes
    heading: str = ""  # it is shared by neighbouring parts

    @property
    def amount(self) -> str:
        return f"{self.total:,} {self.unit}"

    @property
    def basis(self) -> str:
        if self.rough:
            return "rough"
        return f"timed on {self.timed:,}" if self.timed else "by its count of passes"


@dataclass(frozen=True)
class Estimate:
    work: list[Work]
    hardware: str
    remarks: list[str]  # what is known of the images and the models
    overhead: float = 0  # the seconds of checking, loading and reporting, if they were timed

    @property
    def seconds(self) -> float:
        return self.overhead + sum(work.seconds for work in self.work)

    def lines(self) -> Iterator[str]:
        yield from map(printable, self.remarks)
        yield from self._table()
        if not self.work:
            yield "No work is left after the checks."
        yield f"About {duration(self.seconds)} in all on {self.hardware}. Nothing was written."
        if any(work.rough for work in self.work):
            yield "A rough time assumes a search's usual count of passes, and may be far off."

    def _table(self) -> Iterator[str]:
        amounts = max((len(work.amount) for work in self.work), default=0)
        titles = max(map(len, [OVERHEAD, *(printable(work.title) for work in self.work)]))

        def row(title: str, amount: str, seconds: float, basis: str) -> str:
            return (
                f"{title:<{titles}}  {amount:>{amounts}}  {duration(seconds):>10}  {basis}".rstrip()
            )

        for heading, parts in groupby(self.work, lambda work: work.heading):
            if heading:
                yield printable(heading)
            for work in parts:
                yield row(printable(work.title), work.amount, work.seconds, work.basis)
        if self.overhead:
            yield row(OVERHEAD, "", self.overhead, "")
