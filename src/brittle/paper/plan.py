"""Which of the paper's studies run on which images."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from brittle.config.settings import Settings
from brittle.core.aliases import ALIASES, ONLY_IN_TABLE_1
from brittle.core.errors import BrittleError
from brittle.data import open_source
from brittle.data.imagenet_c import released_folders
from brittle.paper.evidence import IMAGENET, IMAGENET_C
from brittle.paper.one_recipe.experiment import one_recipe_settings
from brittle.paper.toy.settings import ToySettings
from brittle.studies import PRESETS
from brittle.studies.plan import plan_measurements

TABLE_1 = ("clean", "fgsm", "pgd", "deepfool", "cw")
ON_NEURIPS = (*TABLE_1, "transfer", "frequency", "universal")
BY_QUERIES, QUERY_IMAGES = ("bandits", "boundary"), 100
ELSEWHERE = ("classwise", "corruptions", "toy")
TABLES = {
    **dict.fromkeys(("clean", "fgsm", "pgd"), "Table 1"),
    "deepfool": "Table 1's DeepFool",  # these two cost far more than the rest of their table
    "cw": "Table 1's C&W",
    "boundary": "Table 2",
    "bandits": "Table 3",
    "transfer": "Table 4",
    "toy": "Table 5",
    "corruptions": "Table 6",
    "universal": "Table 7",
    "classwise": "Figure 1",
    "frequency": "Figure 4",
}


@dataclass(frozen=True)
class Part:
    folder: str  # inside the paper's; empty for that itself
    settings: Settings

    @property
    def title(self) -> str:
        tables = dict.fromkeys(TABLES.get(name, name) for name in self.settings.studies)
        return " and ".join(tables) + (" on ImageNet" if self.folder == IMAGENET else "")


@dataclass(frozen=True)
class Plan:
    parts: list[Part]
    toy: ToySettings | None
    left_out: list[str]  # sentences
    one_recipe: bool = False


def _asked(given: Settings, default: Sequence[str]) -> tuple[Settings, ToySettings | None]:
    """The settings with their presets spelt out and without the toy, and the toy's if it runs."""
    if given.until_decided:
        raise BrittleError(
            "--until-decided is for the verdict of brittle compare. Give brittle paper --time or "
            "--limit."
        )
    own, asked = dict(given.study_settings), default
    toy = ToySettings.read(own.pop("toy", {}), "toy.")
    if "studies" in given.model_fields_set:
        asked = [s for name in given.studies for s in PRESETS.get(name.casefold(), [name])]
        asked = [name.casefold() for name in asked]
    studies = tuple(name for name in asked if name != "toy")
    base = given.model_copy(update={"studies": studies, "study_settings": own})
    return base, toy if "toy" in asked else None


def _parts(folder: str, base: Settings, studies: Sequence[str], **changes: Any) -> list[Part]:
    """A part for these studies, if there are any. With --time, each table is a part of its own."""
    tables: dict[str, list[str]] = defaultdict(list)
    for name in studies:
        tables[TABLES.get(name, name) if base.time else ""].append(name)
    return [_part(folder, base, its, changes) for its in tables.values()]


def _part(folder: str, base: Settings, studies: Sequence[str], changes: dict[str, Any]) -> Part:
    """It gets --eps only if that reaches one of its studies."""
    planned = [m for m in plan_measurements(base) if m.description.set_as in studies]
    if base.threats or any(m.description.target for m in planned):
        raise BrittleError("The paper has no targets, and one norm at a time. Use brittle compare.")
    eps = (
        base.eps
        if any(m.follows_eps and m.description.norm == base.norm for m in planned)
        else None
    )
    export = base.export if any(m.description.attacks for m in planned) else None
    changes = changes | {"studies": tuple(studies), "eps": eps, "export": export}
    return Part(folder, base.model_copy(update=changes))


def _few(base: Settings) -> int:
    return min(base.limit or QUERY_IMAGES, QUERY_IMAGES)


def plan_one_recipe(given: Settings) -> Plan:
    default = (*ON_NEURIPS, "classwise", "corruptions", *BY_QUERIES)
    base, toy = _asked(one_recipe_settings(given), default)
    slow = [name for name in base.studies if name in ("cw", *BY_QUERIES)]
    parts = _parts("", base, [name for name in base.studies if name not in slow])
    parts += _parts("", base, slow, limit=_few(base))
    if not (parts or toy):
        raise BrittleError("The list of studies is empty.")
    return Plan(parts, toy, [], one_recipe=True)


def plan_paper(given: Settings, imagenet: Path | None, imagenet_c: Path | None) -> Plan:
    protocol = given.protocol if "protocol" in given.model_fields_set else "paper"
    given = given.model_copy(update={"data": given.data or "neurips2017", "protocol": protocol})
    base, toy = _asked(given, (*ON_NEURIPS, *BY_QUERIES, *ELSEWHERE))
    asked = base.studies
    plan_measurements(base)  # checks the settings of every study
    if imagenet and not open_source(imagenet).labelled:
        raise BrittleError(
            f"--imagenet {imagenet} has no labels. Give the validation set as synset folders, or "
            "with Kaggle's LOC_val_solution.csv beside the images."
        )
    if imagenet_c and not released_folders(imagenet_c):
        raise BrittleError(
            f"--imagenet-c {imagenet_c} is not ImageNet-C, whose folders are like fog/3/n01440764."
        )

    parts, left_out = list[Part](), []
    # Given all ten, two meet only what they meet in the paper.
    idle = ONLY_IN_TABLE_1 if base.models.keys() >= ALIASES.keys() else ()
    fewer = {name: spec for name, spec in base.models.items() if name not in idle}

    def add(folder: str, studies: list[str], **changes: Any) -> None:
        first = [name for name in studies if name in TABLE_1 or not idle]
        rest = [name for name in studies if name not in first]
        for group, models in ((first, base.models), (rest, fewer)):
            parts.extend(_parts(folder, base, group, models=models, **changes))

    add("", [name for name in asked if name not in (*BY_QUERIES, *ELSEWHERE)])
    add("", [name for name in asked if name in BY_QUERIES], limit=_few(base))
    if imagenet and base.studies:
        add(IMAGENET, ["clean", "classwise"] if "classwise" in asked else ["clean"], data=imagenet)
    elif wanted := [name for name in ("clean", "classwise") if name in asked]:
        left_out.append(f"Without --imagenet, these are not run on it: {', '.join(wanted)}.")
    if "corruptions" in asked and imagenet_c:
        add(IMAGENET_C, ["corruptions"], data=imagenet_c)
        if not imagenet and len(parts) == 1:
            left_out.append("Without --imagenet, the claim on corruptions has no clean accuracy.")
    elif "corruptions" in asked:
        left_out.append("Without --imagenet-c, corruptions is not run.")
    if not (parts or toy):
        raise BrittleError(" ".join(left_out) or "The list of studies is empty.")
    return Plan(parts, toy, left_out)


def paper_protocol() -> dict[str, dict[str, Any]]:
    """The settings that a value must have been measured with, to stand beside the paper's."""
    studies = (*ON_NEURIPS, *BY_QUERIES)
    settings = Settings.read({"models": {}, "protocol": "paper", "studies": studies})
    free = ("eps", "export", "revision", "seeds", "networks")
    found = {m.description.study: m.description.settings for m in plan_measurements(settings)}
    found["toy"] = ToySettings.read({}).model_dump()
    return {study: {k: v for k, v in its.items() if k not in free} for study, its in found.items()}
