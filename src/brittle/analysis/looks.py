"""The level of every interval and test, in a run that looked at its results before it ended.

Each look gets a fixed share of the 5%, and the shares of all possible looks add up to one. So by
Bonferroni's inequality, an interval or a test holds wherever the run stops, and however often it
is taken up again.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Concatenate, ParamSpec, Protocol, TypeVar

FIRST_LOOK = 40  # images
MARGIN = 0.02  # of accuracy, within which two models are alike
EQUAL_LOOKS, EQUAL_SHARE = 8, 0.1

_share = ContextVar("share", default=1.0)


def next_look(images: int) -> int:
    """The number of images at the look that follows one at so many."""
    return max(FIRST_LOOK, 2 * images)


def share_of_look(look: int) -> float:
    """The share of the 5% that a run's first, second or later look gets. 0 is a run with none."""
    if (later := look - EQUAL_LOOKS) <= 0:
        return EQUAL_SHARE if look else 1.0
    return (1 - EQUAL_LOOKS * EQUAL_SHARE) * 2 / ((later + 1) * (later + 2))


def current_share() -> float:
    return _share.get()


@contextmanager
def at_look(look: int) -> Iterator[None]:
    """Make the intervals and tests inside it those of this look."""
    token = _share.set(share_of_look(look))
    try:
        yield
    finally:
        _share.reset(token)


class Looked(Protocol):
    @property
    def look(self) -> int: ...


Run = TypeVar("Run", bound=Looked)
Rest = ParamSpec("Rest")
Found = TypeVar("Found")


def at_its_look(
    function: Callable[Concatenate[Run, Rest], Found],
) -> Callable[Concatenate[Run, Rest], Found]:
    """Run a function at the last look of its first argument, an analysis. Not for generators."""

    @wraps(function)
    def at_that_level(run: Run, /, *arguments: Rest.args, **named: Rest.kwargs) -> Found:
        with at_look(run.look):
            return function(run, *arguments, **named)

    return at_that_level
