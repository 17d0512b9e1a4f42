"""Which of the paper's studies run on which images."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from brittle.data import open_source
from brittle.data.imagenet_c import released_folders
from brittle.errors import BrittleError
from brittle.settings import Settings
from brittle.store.paper import IMAGENET, IMAGENET_C
from brittle.studies import PRESETS, plan_measurements
from brittle.toy import ToySettings

ON_NEURIPS = ("fgsm", "pgd", "deepfool", "transfer", "frequency", "universal", "cw")
BY_QUERIES, QUERY_IMAGES = ("bandits", "boundary"), 100
ELSEWHERE = ("classwise", "corruptions", "toy")


@dataclass(frozen=True)
class Part:
    folder: str  # inside the paper's; empty for that itself
    settings: Settings


@dataclass(frozen=True)
class Plan:
    parts: list[Part]
    toy: ToySettings | None
    left_out: list[str]  # sentences


def plan_paper(given: Settings, imagenet: Path | None, imagenet_c: Path | None) -> Plan:
    own = dict(given.study_settings)
    toy = ToySettings.read(own.pop("toy", {}), "toy.")
    chosen = given.model_fields_set
    asked = ["clean", *ON_NEURIPS, *BY_QUERIES, *ELSEWHERE]
    if "studies" in chosen:
        asked = [s for name in given.studies for s in PRESETS.get(name.casefold(), [name])]
        asked = [name.casefold() for name in asked]
    base = given.model_copy(
        update={
            "data": given.data or "neurips2017",
            "protocol": given.protocol if "protocol" in chosen else "paper",
            "studies": tuple(name for name in asked if name != "toy"),
            "study_settings": own,
        }
    )
    with_radii = {m.about.study for m in plan_measurements(base) if m.follows_eps}
    if imagenet and not open_source(imagenet).labelled:
        raise BrittleError(
            f"--imagenet {imagenet} has no labels. Give the validation set as synset folders, or "
            "with Kaggle's LOC_val_solution.csv beside the images."
        )
    if imagenet_c and not released_folders(imagenet_c):
        raise BrittleError(
            f"--imagenet-c {imagenet_c} is not ImageNet-C, whose folders are like fog/3/n01440764."
        )

    parts = []

    def add(folder: str, studies: list[str], **changes: Any) -> None:
        if studies:
            eps = base.eps if with_radii & set(studies) else None
            changes |= {"studies": tuple(studies), "eps": eps}
            parts.append(Part(folder, base.model_copy(update=changes)))

    add("", [name for name in asked if name not in (*BY_QUERIES, *ELSEWHERE)])
    few = min(base.limit or QUERY_IMAGES, QUERY_IMAGES)
    add("", [name for name in asked if name in BY_QUERIES], limit=few)
    left_out = []
    for folder, data, studies in (
        (IMAGENET, imagenet, ["clean", "classwise"]),
        (IMAGENET_C, imagenet_c, ["corruptions"]),
    ):
        wanted = [name for name in studies if name in asked]
        if data:
            add(folder, wanted or ["clean"] * (folder == IMAGENET and bool(parts)), data=data)
        elif wanted:
            left_out.append(f"Without --{folder}, these are not run on it: {', '.join(wanted)}.")
    if not parts and "toy" not in asked:
        raise BrittleError(" ".join(left_out) or "The list of studies is empty.")
    return Plan(parts, toy if "toy" in asked else None, left_out)


def paper_protocol() -> dict[str, dict[str, Any]]:
    """The settings that a value must have been measured with, to stand beside the paper's."""
    settings = Settings.read(
        {"models": {}, "protocol": "paper", "studies": (*ON_NEURIPS, *BY_QUERIES)}
    )
    free = ("eps", "export", "revision", "seeds", "networks")
    found = {m.about.study: m.about.settings for m in plan_measurements(settings)}
    found["toy"] = ToySettings.read({}).model_dump()
    return {study: {k: v for k, v in its.items() if k not in free} for study, its in found.items()}
