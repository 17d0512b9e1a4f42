"""What goes into a paper: one LaTeX table of results, and the references for what ran."""

import re
from collections.abc import Iterator
from importlib.resources import files

import pandas as pd

from brittle.analysis.analyse import Analysis
from brittle.analysis.curves import Curve
from brittle.analysis.grids import Grid
from brittle.analysis.scorecard import BEST, FEWER_ATTACKS, entries
from brittle.core.radii import NORMS, format_radius
from brittle.core.records import RELEASED, Description
from brittle.report.formats import BLANK, NO_FIGURE, booktabs, latex_row, latex_text, why_withheld

# The keys in references.bib, by study, by setting, and by kind of data.
CITED = {
    "fgsm": "goodfellow2015explaining",
    "pgd": "madry2018towards",
    "pgd_quick": "madry2018towards",
    "classwise": "madry2018towards",
    "strong": "madry2018towards andriushchenko2020square",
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
    """A row for each model or group and a column for each attack, in a block for each radius."""
    view = analysis.headline.by_group
    curves = [*view.attacks, *view.worst_cases]
    titles = list(dict.fromkeys(curve.description.title for curve in curves))
    threats = [(worst.description.norm, r) for worst in view.worst_cases for r in worst.radii if r]
    labels = [f"{NORMS[norm].title} radius {format_radius(r, norm)}" for norm, r in threats]
    clean = {"Clean": _column(view, view.clean, None)} if view.has_clean else {}

    means = {
        grid.description.heading: _column(view, grid, None, "mean_accuracy") for grid in view.grids
    } | {union.description.title: _column(view, union, None) for union in view.unions}
    others = clean | means  # the same in each block

    body: list[str] = []
    for (norm, radius), label in zip(threats, labels, strict=True):
        here = {
            c.description.title: _column(view, c, radius)
            for c in curves
            if c.description.norm == norm
        }
        if len(threats) > 1:
            if body:
                body.append(r"\midrule")
            span = 1 + len(others) + len(titles)
            body.append(latex_row(rf"\multicolumn{{{span}}}{{l}}{{\emph{{{latex_text(label)}}}}}"))
        body += _rows(view, [*others.values(), *(here.get(title, {}) for title in titles)])
    body = body or list(_rows(view, list(others.values())))

    caption = f"{view.accuracy.capitalize()} in %"
    if len(labels) == 1:
        caption += f" at {labels[0]}"
    if len(analysis.counts) > 1:
        caption += f", on the {min(analysis.counts)} images that all the results share"
    if view.of_groups:
        caption += ", as mean ± standard deviation over each group's members"
    caption += ". The best is in bold." if len(view.members) > 1 else "."
    for mark, meaning in (
        ("†", "Its lead is not significant"),
        ("⚠", "It met fewer attacks than another"),
    ):
        if any(latex_text(mark) in row for row in body):
            caption += f" {mark} {meaning}."
    shown: list[Curve | Grid] = [*view.curves, *view.grids]
    causes = dict.fromkeys(
        why_withheld({n: why}) for r in shown for n, why in view.withheld(r).items()
    )
    caption = " ".join([caption, *causes])
    return booktabs("results", caption, ["Method", *others, *titles], body)


def _rows(view: Analysis, columns: list[dict[str, str]]) -> Iterator[str]:
    for name in view.members:
        cells = (column.get(name, latex_text(BLANK.value)) for column in columns)
        yield latex_row(latex_text(name), *cells)


def _column(
    view: Analysis, result: Curve | Grid, radius: float | None, metric: str = "accuracy"
) -> dict[str, str]:
    found = entries(view, result, metric, radius)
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
            if entry.mark != BEST:
                cells[name] += latex_text("†")
    return cells
