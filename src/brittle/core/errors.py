"""The one error that Brittle raises for bad input, and helpers for wording it."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class BrittleError(Exception):
    """Something the user can mend. The message names the cause and the fix."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known words, or nothing when none is near."""
    spelling = {name.casefold(): name for name in known}
    near = get_close_matches(word.casefold(), spelling, n=3)
    return f" Did you mean {' or '.join(repr(spelling[name]) for name in near)}?" if near else ""


def some_of(names: Sequence[str], most: int = 8, separator: str = ", ") -> str:
    rest = [f"and {len(names) - most} more"] if len(names) > most else []
    return separator.join([*names[:most], *rest])


def listed(words: Sequence[str]) -> str:
    """Join words as in a sentence: a, b and c."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def gist(error: BaseException) -> str:
    """The opening of another library's message, short enough to quote."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:300]}{'…' if len(text) > 300 else ''}"


def is_out_of_memory(error: BaseException) -> bool:
    """Recognise an out-of-memory error. Most allocators show it only in the message."""
    words: tuple[str, ...] = ("out of memory", "can't allocate memory", "not enough memory")
    words += ("ALLOC_FAILED", "ALLOCATION_FAILED")  # from cuBLAS and cuDNN
    words += ("unable to find an engine",)  # when the workspace of no cuDNN plan fits
    named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return named or (isinstance(error, RuntimeError) and any(w in str(error) for w in words))
