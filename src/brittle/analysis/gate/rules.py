"""What `brittle check` is asked, from its flags or from a settings file's `[[check]]` tables."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from brittle.config.options import Commas, Options
from brittle.config.settings import Settings, read_config
from brittle.core.errors import BrittleError, did_you_mean
from brittle.core.radii import Norm, parse_radii
from brittle.distortions.alexnet import ALEXNET_ERRORS

ALLOWABLE = (
    *("randomised", "scores", "masked_gradient", "surrogate"),
    *("batch_dependent", "softmax", "saturated"),
    *("nan", "zero_gradient", "gradient_free", "plateau", "still_falling"),
    *("invalid", "unmet", "no_gradient", "targeted", "unlabelled"),
)
BESIDE_A_FILE = ("against", "model", "allow", "confident")  # the flags that reach its rules
THRESHOLDS = {"min_accuracy", "max_drop"}


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("write a share, such as 0.02")
    return value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Share = Annotated[float | None, BeforeValidator(_not_a_switch)]


class Rule(Options):
    min_accuracy: Share = Field(None, ge=0, le=1)
    confident: bool = False
    against: Path | None = None
    max_drop: Share = Field(None, ge=0, lt=1)
    model: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
    study: Literal["clean", "worst_case", "corruptions"] = "worst_case"
    eps: Any = None
    norm: Norm | None = None
    corruption: str | None = Field(None, min_length=1)
    class_name: str | None = Field(None, min_length=1, coerce_numbers_to_str=True)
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
    if "corruption" in values:
        values.setdefault("study", "corruptions")
    rule = Rule.read(values, also=("class",))
    if rule.max_drop is not None and rule.against is None:
        raise BrittleError("--max-drop needs --against, the earlier run that the fall is from.")
    if rule.confident and rule.min_accuracy is None:
        raise BrittleError("--confident needs --min-accuracy. --max-drop always uses its interval.")
    if rule.min_accuracy is None and rule.against is None:
        raise BrittleError("There is nothing to check. Give --min-accuracy, --against or --config.")
    if rule.against and rule.max_drop is None and (rule.names_a_study or rule.class_name):
        raise BrittleError("--against needs --max-drop for a study, a corruption or a class.")
    if rule.attack_norm and rule.study != "worst_case":
        raise BrittleError(f"--eps and --norm are for the worst case, not for {rule.study}.")
    if rule.eps is not None and rule.attack_norm:
        parse_radii(rule.eps, rule.attack_norm)
    if rule.corruption and rule.study != "corruptions":
        raise BrittleError(f"--corruption is for the study corruptions, not for {rule.study}.")
    if rule.corruption and rule.corruption not in ALEXNET_ERRORS:
        hint = did_you_mean(rule.corruption, ALEXNET_ERRORS)
        raise BrittleError(f"There is no corruption {rule.corruption!r}.{hint}")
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
    for key in ("against", "confident"):
        if key in flags and not any(getattr(rule, key) for rule in rules):
            raise BrittleError(f"--{key} reaches no rule of {file}.")
    return rules


def _tables(file: Path) -> list[dict[str, Any]]:
    values = read_config(file)
    tables = values.pop("check", [])
    # A rule in the wrong place must not go unchecked while the others pass.
    models = {f"models.{name}": table for name, table in values.get("models", {}).items()}
    for key, value in (values | models).items():
        if isinstance(value, dict) and value.keys() & THRESHOLDS:
            raise BrittleError(f"In {file}, a rule fell into [{key}]. Start it with [[check]].")
        if not isinstance(value, dict) and key not in Settings.model_fields:
            raise BrittleError(
                f"In {file}, {key!r} is not a setting of the run. Each rule, with all its keys, "
                "goes under a line [[check]]."
            )
    if not (tables and isinstance(tables, list) and all(isinstance(t, dict) for t in tables)):
        raise BrittleError(f"{file} has no rules. Start each with [[check]], in double brackets.")
    return tables


def _with_flags(table: dict[str, Any], flags: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    values = dict(table)
    if isinstance(against := values.get("against"), str):
        values["against"] = folder / Path(against).expanduser()
    reaches = {
        "against": "max_drop" in table or "against" in table,
        "confident": "min_accuracy" in table,
    }
    return values | {key: value for key, value in flags.items() if reaches.get(key, True)}
