"""What goes into a paper: one LaTeX table of results, and the references for what ran."""

import re
from importlib.resources import files

import pandas as pd

from brittle.analysis.analyse import Analysis
from brittle.analysis.curves import Curve
from brittle.analysis.grids import Grid
from brittle.analysis.proofs import PROVED
from brittle.analysis.scorecard import BEST, FEWER_ATTACKS, Entry, entries
from brittle.core.errors import listed
from brittle.core.radii import NORMS, format_radius
from brittle.core.records import CERTIFY, RELEASED, Description
from brittle.report.formats import BLANK, NO_FIGURE, booktabs, latex_row, latex_text, why_withheld

# The keys in references.bib, by study, by setting, and by kind of data.
CITED = {
    "fgsm": "goodfellow2015explaining",
    "pgd": "madry2018towards",
    "pgd_quick": "madry2018towards",
    "classwise": "madry2018towards",
    "strong": "madry2018towards andriushchenko2020square",
    "certify": "zhang2018efficient wang2021beta",
    "apgd": "croce2020reliable",
    "sigma_zero": "cina2025sigma",
    "patch": "karmon2018lavan",
    "spatial": "engstrom2019exploring",
    "cw": "carlini2017towards",
    "deepfool": "moosavi2016deepfool",
    "ddn": "rony2019decoupling",
    "fmn": "pintor2021fast",
    "autoattack": "croce2020reliable croce2020minimally andriushchenko2020square",
    "square": "andriushchenko2020square",
    "bandits": "ilyas2019prior",
    "boundary": "brendel2018decision",
    "hopskipjump": "chen2020hopskipjump",
    "transfer": "kurakin2017adversarial",
    "universal": "moosavi2017universal benz2021adversarial",
    "corruptions": "hendrycks2019benchmarking",
    "frequency": "benz2021adversarial",
    "fourier": "yin2019fourier",
}
CITED_OPTIONS = {
    "draws": "athalye2018obfuscated",  # and a surrogate
    "momentum": "dong2018boosting",
    "diversity": "xie2019improving",
    "kernel": "dong2019evading",
}
SMOOTHING = "cohen2019certified"
SPARSE_RS = "croce2022sparse"
CITED_DATA = {
    "NeurIPS-2017": "kurakin2018competition",
    "ImageNet": "russakovsky2015imagenet",
    RELEASED: "hendrycks2019benchmarking",
    "Fashion-MNIST": "xiao2017fashion",
}


def references(analysis: Analysis) -> str:
    """BibTeX entries for the studies that have results, and for the data if it is a known set."""
    ran = [r.description for r in analysis.attacks + analysis.grids if not r.description.is_own]
    cited = [_cited(description) for description in ran]
    if any(
        model.remedies or model.draws or model.surrogate
        for model in analysis.manifest.models.values()
    ):
        cited.append(CITED_OPTIONS["draws"])
    for model in dict.fromkeys(name for curve in analysis.proofs for name in curve.models):
        cited.append(SMOOTHING if analysis.is_smoothed(model) else CITED[CERTIFY])
    keys = " ".join([*cited, CITED_DATA.get(analysis.manifest.data.kind, "")]).split()
    known = files(__package__).joinpath("references.bib").read_text(encoding="utf-8")
    by_key = {key: f"{entry}\n" for entry, key in re.findall(r"(?ms)^(@\w+{(\w+),.*?^})", known)}
    return "\n".join(by_key[key] for key in dict.fromkeys(keys))


def _cited(description: Description) -> str:
    if description.study == "strong" and description.norm in ("l1", "l0"):
        return f"{CITED['pgd']} {SPARSE_RS}"
    keys = [
        CITED.get(description.study, ""),
        *(CITED_OPTIONS.get(key, "") for key in description.settings),
    ]
    return " ".join(keys)


def results_table(analysis: Analysis) -> str:
    """A row for each model or group, and a column for each headline accuracy."""
    view = analysis.headline.by_group
    threats = [(worst, radius) for worst in view.worst_cases for radius in worst.radii if radius]
    labels = [_threat(worst, radius) for worst, radius in threats]
    columns = {"Clean": entries(view, view.clean, "accuracy")} if view.has_clean else {}
    if len(threats) == 1:
        columns |= _each_attack(view, *threats[0])
    for (worst, radius), label in zip(threats, labels, strict=True):
        columns[label if labels[1:] else "Worst case"] = entries(view, worst, "accuracy", radius)
    for curve, radius in ((c, r) for c in view.proofs for r in c.radii if r):
        label = _threat(curve, radius)
        title = "Proved" if labels == [label] else f"Proved, {label}"
        columns[title] = entries(view, curve, PROVED, radius)
    columns |= {each.description.title: entries(view, each, "accuracy") for each in view.unions}
    columns |= {grid.description.heading: entries(view, grid, grid.metric) for grid in view.grids}
    cells = [_cells(column) for column in columns.values()]
    body = [
        latex_row(latex_text(name), *(its.get(name, latex_text(BLANK.value)) for its in cells))
        for name in view.members
    ]

    caption = f"{view.accuracy.capitalize()} in % on n = {min(analysis.counts)} images"
    for grid in (grid for grid in view.grids if grid.is_apart):
        count = min(len(grid.images(name)) for name in grid.models)
        caption += f" ({grid.description.heading}: n = {count})"
    if view.of_groups:
        caption += ", as mean ± standard deviation over each group's members"
    if labels:
        at = "each radius" if labels[1:] else labels[0]
        caption += f". The worst case at {at} is over all the attacks, for each image"
    if any(view.is_smoothed(name) for name in view.members):
        smoothed = listed([name for name in view.members if view.is_smoothed(name)])
        caption += f". The figures of {smoothed} are under randomised smoothing"
    caption += ". The highest value is in bold." if len(view.members) > 1 else "."
    for mark, meaning in (
        ("†", "Significantly higher than all the others (p < 0.05, corrected)"),
        ("⚠", "It met fewer attacks than another"),
    ):
        if any(latex_text(mark) in row for row in body):
            caption += f" {mark} {meaning}."
    shown: list[Curve | Grid] = [*view.curves, *view.proofs, *view.grids]
    causes = dict.fromkeys(
        why_withheld({n: why}) for r in shown for n, why in view.withheld(r).items()
    )
    return booktabs("results", " ".join([caption, *causes]), ["Method", *columns], body)


def _threat(worst: Curve, radius: float) -> str:
    norm = worst.description.norm
    return f"{NORMS[norm].title} {format_radius(radius, norm)}"


def _each_attack(view: Analysis, worst: Curve, radius: float) -> dict[str, dict[str, Entry]]:
    """A column for each attack at this radius, less one that the worst case only repeats."""

    def values(curve: Curve) -> dict[str, str]:
        return {name: str(e.value) for name, e in entries(view, curve, "accuracy", radius).items()}

    # The strong attack starts from the others' examples, so it is their worst case as a rule.
    last = next((c for c in view.attacks if c.description.adaptive or not view.attacks[1:]), None)
    return {
        curve.description.title: entries(view, curve, "accuracy", radius)
        for curve in view.attacks
        if values(curve) and not (curve is last and values(curve) == values(worst))
    }


def _cells(found: dict[str, Entry]) -> dict[str, str]:
    cells = {name: NO_FIGURE.value for name, entry in found.items() if entry.cause}
    found = {name: entry for name, entry in found.items() if name not in cells}
    rivals = {name: entry.value for name, entry in found.items() if entry.mark != FEWER_ATTACKS}
    for name, entry in found.items():
        spread = "" if pd.isna(entry.deviation) else f" ± {100 * entry.deviation:.1f}"
        cells[name] = latex_text(f"{100 * entry.value:.1f}{spread}")
        if name not in rivals:
            cells[name] += latex_text("⚠")
        elif len(found) > 1 and entry.value == max(rivals.values()):
            cells[name] = rf"\textbf{{{cells[name]}}}"
        if entry.mark == BEST:
            cells[name] += latex_text("†")
    return cells
