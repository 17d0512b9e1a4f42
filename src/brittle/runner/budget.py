"""`--time`: sizes each block of images by the pace of those before it, and keeps time to report."""

from contextlib import suppress
from dataclasses import dataclass
from math import inf
from time import monotonic

from brittle.core.errors import BrittleError
from brittle.runner.blocks import Blocks, fewest_images
from brittle.runner.estimate import seconds_to_report
from brittle.runner.progress import duration
from brittle.runner.schedule import OutOfTime

GROWTH = 3  # a block has at most so many times the images that its pace was measured on
TIMING = 0.04  # of the time at most goes to timing the report, which grows with the run
# Shares of the whole time:
LAST_BLOCK = 0.1  # with less than this left, a block takes all of it, and not half
SLACK = 0.02  # with less than this left, no block starts; and one is cut off this much too late


class TooLittleTime(BrittleError):
    """Some work of a fixed size can't be done in the time."""


@dataclass
class Budget:
    seconds: float
    started: float  # on the monotonic clock
    writes_report: bool
    reporting: float = 0  # the seconds that are kept for the report,
    reporting_stale: float = -inf  # and when they are to be timed again
    images: int = 0  # that this command has added,
    spent: float = 0  # in so many seconds

    def grow(self, blocks: Blocks, target: int) -> None:
        """Bring the run as near to so many images as the time allows."""
        if not self.images and blocks.done < target:
            # However long this takes, every command gets further and has something to report.
            least = max(blocks.done + 1, fewest_images(blocks.measurements))
            self._run(blocks, min(least, target), inf)
            if monotonic() > self.started + self.seconds:
                blocks.display.say("The checks and the first image took longer than --time.")
        with suppress(OutOfTime):
            while blocks.done < target and (left := self._left(blocks)) > SLACK * self.seconds:
                share = left if left < LAST_BLOCK * self.seconds else left / 2
                now, two_more = (blocks.seconds_to_finish(blocks.done + n) for n in (0, 2))
                pace = self.spent / self.images + (two_more - now) / 2  # half may be for a fit
                more = max(1, int(min(share / pace, GROWTH * self.images)))
                deadline = monotonic() + left + SLACK * self.seconds
                self._run(blocks, min(blocks.done + more, target), deadline)

    def refuse_a_long_fit(self, blocks: Blocks) -> None:
        if (seconds := blocks.seconds_to_finish(0)) > self.seconds:
            raise TooLittleTime(
                f"Fitting the universal perturbations takes about {duration(seconds)} on any "
                "number of images. Give a longer --time, or lower universal.batches."
            )

    def _run(self, blocks: Blocks, count: int, deadline: float) -> None:
        started, before = monotonic(), blocks.done
        left = duration(self.started + self.seconds - started)
        blocks.display.status(f"Going on to {count:,} of {blocks.total:,} images, with {left} left")
        blocks.run(count, deadline)
        self.images += count - before
        self.spent += monotonic() - started

    def _left(self, blocks: Blocks) -> float:
        """The seconds that are left for more images."""
        if self.reporting_stale <= (now := monotonic()) < self.started + self.seconds:
            self.reporting = seconds_to_report(blocks.checked.store, self.writes_report)
            self.reporting_stale = now + (monotonic() - now) / TIMING
        kept = self.reporting + blocks.seconds_to_finish(blocks.done)
        return self.started + self.seconds - kept - monotonic()
