"""What `brittle check` is asked, from its flags or from a settings file's `[[check]]` tables."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from brittle.analysis.gate.checks import MisplacedRule
from brittle.config.options import Commas, Options
from brittle.config.settings import Settings, read_config
from brittle.core.errors import BrittleError
from brittle.core.radii import Norm, parse_radii

ALLOWABLE = (
    *("randomised", "scores", "masked_gradient", "surrogate"),
    *("batch_dependent", "softmax", "saturated"),
    *("nan", "zero_gradient", "gradient_free", "plateau", "still_falling"),
    *("invalid", "unmet", "no_gradient", "targeted", "weak_attacks", "unlabelled"),
)
BESIDE_A_FILE = ("against", "model", "allow", "confident")  # the flags that reach its rules
NAMED = ("corruption", "transform", "shift")  # each names one part of a study
TESTS = {"min_accuracy", "max_drop", "against"}  # a table with any of these is a rule


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("write a share, such as 0.02")
    return value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class Rule(Options):
    min_accuracy: Annotated[float | None, BeforeValidator(_not_a_switch)] = Field(None, ge=0, le=1)
    confident: bool = True
    against: Path | None = None
    max_drop: Annotated[float, BeforeValidator(_not_a_switch)] = Field(0.05, ge=0, lt=1)
    model: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
    study: Literal[
        "clean", "worst_case", "certify", "union", "corruptions", "transforms", "shifts"
    ] = "worst_case"
    eps: Any = None
    norm: Norm | None = None
    corruption: str | None = Field(None, min_length=1)
    class_name: str | None = Field(None, min_length=1, coerce_numbers_to_str=True)
    transform: str | None = Field(None, min_length=1)
    shift: str | None = Field(None, min_length=1)
    slice: str | None = None
    allow: Annotated[tuple[str, ...], Commas] = ()

    @property
    def names_a_study(self) -> bool:
        return "study" in self.model_fields_set

    @property
    def attack_norm(self) -> str | None:
        """The one norm that the rule is narrowed to, if any."""
        return self.norm or (None if self.eps is None else "linf")


def read_rule(written: Mapping[str, Any]) -> Rule:
    """Validate a rule, and refuse one in which a key would have no effect."""
    values = {"class_name" if key == "class" else key: value for key, value in written.items()}
    for key in values.keys() & NAMED:
        values.setdefault("study", f"{key}s")
    rule = Rule.read(values, also=("class",))
    if "max_drop" in values and rule.against is None:
        raise BrittleError("--max-drop needs --against, the earlier run that the fall is from.")
    if rule.min_accuracy is None and rule.against is None:
        raise BrittleError("There is nothing to check. Give --min-accuracy, --against or --config.")
    if rule.attack_norm and rule.study not in ("worst_case", "certify"):
        raise BrittleError(
            f"--eps and --norm are for the worst case and certify, not for {rule.study}."
        )
    if rule.eps is not None and rule.attack_norm:
        parse_radii(rule.eps, rule.attack_norm)
    for key in NAMED:
        if key in values and rule.study != f"{key}s":
            raise BrittleError(f"--{key} is for the study {key}s, not for {rule.study}.")
    if rule.slice is not None and not all(rule.slice.partition("=")):
        raise BrittleError(
            f"Write --slice as COLUMN=VALUE, such as camera=old, not {rule.slice!r}."
        )
    if rule.study == "shifts" and (rule.slice or rule.class_name):
        raise BrittleError("--slice and --class are for the run's own images, not for a shift's.")
    for name in rule.allow:
        if name not in ALLOWABLE:
            raise BrittleError(f"--allow takes {', '.join(ALLOWABLE)}, not {name!r}.")
    return rule


def read_rules(file: Path, flags: Mapping[str, Any]) -> list[Rule]:
    """Read a file's rules, with the given `flags` in place of their keys."""
    for key in flags:
        if key not in BESIDE_A_FILE:
            raise BrittleError(f"With --config, write {key} in a [[check]] table of {file}.")
    rules = []
    for number, table in enumerate(_tables(file), 1):
        try:
            rules.append(read_rule(_with_flags(table, flags, file.parent)))
        except BrittleError as error:
            raise BrittleError(f"In [[check]] number {number} of {file}: {error}") from None
    if "against" in flags and not any(rule.against for rule in rules):
        raise BrittleError(f"--against reaches no rule of {file}.")
    return rules


def _tables(file: Path) -> list[dict[str, Any]]:
    values = read_config(file)
    tables = values.get("check", [])
    proper = tables if isinstance(tables, list) else []
    for place, table in _rules_in(values):
        if not any(table is each for each in proper):
            where = f"fell into [{place}]" if place else "stands above the first table"
            raise MisplacedRule(
                f"In {file}, a rule {where}. Start it with [[check]], in double brackets."
            )
    for key, value in values.items():
        if not isinstance(value, dict) and key not in ("check", *Settings.model_fields):
            raise MisplacedRule(
                f"In {file}, {key!r} is not a setting of the run. Each rule, with all its keys, "
                "goes under a line [[check]]."
            )
    if not (proper and all(isinstance(table, dict) for table in proper)):
        raise BrittleError(f"{file} has no rules. Start each with [[check]], in double brackets.")
    return proper


def _rules_in(value: Any, place: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield every table that reads as a rule, however deep it is, with its dotted name."""
    if isinstance(value, list):
        for item in value:
            yield from _rules_in(item, place)
    elif isinstance(value, dict):
        if any(not isinstance(value[key], dict) for key in value.keys() & TESTS):
            yield place, value
        for key, item in value.items():
            yield from _rules_in(item, f"{place}.{key}" if place else key)


def _with_flags(table: dict[str, Any], flags: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    values = dict(table) | dict(flags)
    if "min_accuracy" in table and not table.keys() & {"max_drop", "against"}:
        values.pop("against", None)
    elif "against" not in flags and isinstance(against := table.get("against"), str):
        values["against"] = folder / Path(against).expanduser()
    return values
