"""The outcome of one check, with the fields of `brittle check --json`."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from brittle.core.errors import BrittleError

Reason = Literal["worse", "too_few_images", "missing", "distrusted", "misplaced"]


class MissingResults(BrittleError):
    """A run lacks the results that a rule is about."""


class MisplacedRule(BrittleError):
    """A file has a rule where it would go unchecked."""


class Check(BaseModel):
    model_config = ConfigDict(frozen=True)

    result: Literal["pass", "fail", "warn"]
    reason: Reason | None = None  # why it failed, or why a pass shows little
    text: str
    # The rest is set if the check is of a number.
    subject: str | None = None  # the next fields, in words
    model: str | None = None
    study: str | None = None
    norm: str | None = None
    eps: float | None = None
    corruption: str | None = None
    class_name: str | None = Field(default=None, serialization_alias="class")
    transform: str | None = None
    shift: str | None = None
    slice: str | None = None
    metric: Literal["accuracy", "proved", "change"] | None = None
    value: float | None = None
    low: float | None = None
    high: float | None = None
    n: int | None = None
    required: float | None = None  # the least value that the rule allows
    images_needed: int | None = None


def all_pass(checks: list[Check]) -> bool:
    return all(check.result != "fail" for check in checks)
