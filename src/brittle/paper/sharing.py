"""Shares the time of `brittle paper --time` among the paper's tables."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from time import monotonic
from typing import NamedTuple

from brittle.runner.budget import TooLittleTime


class Job(NamedTuple):
    title: str
    least: float  # the seconds that it is worth starting for
    most: float  # the seconds of all its images
    run: Callable[[float], None]  # within so many seconds


def share_time(jobs: Sequence[Job], deadline: float) -> list[str]:
    """Run the jobs, cheapest first, and return the titles of those that didn't fit.

    Each job that fits gets its least time, and an equal share of the rest. What one leaves goes to
    those after it. The cheapest always runs, so that there is something to report.
    """
    waiting, refused = sorted(jobs, key=lambda job: job.least), list[Job]()
    while waiting:
        left, needed = deadline - monotonic(), accumulate(job.least for job in waiting)
        fitting = [job for job, total in zip(waiting, needed, strict=True) if total <= left]
        if not fitting and len(waiting) + len(refused) < len(jobs):
            break
        job, *later = fitting or waiting[:1]
        spare = left - sum(each.least for each in fitting or [job])
        # A later job that needs less than an equal share leaves more for this one.
        wanted = sorted(each.most - each.least for each in later)
        while wanted and wanted[0] < spare / (len(wanted) + 1):
            spare -= wanted.pop(0)
        try:
            waiting.pop(0).run(max(1, job.least + spare / (len(wanted) + 1)))
        except TooLittleTime:
            refused.append(job)
            if len(refused) == len(jobs):
                raise
    return [job.title for job in (*refused, *waiting)]
