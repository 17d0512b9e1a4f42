"""The toy experiment's tables, and the words that say how to read them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from brittle.paper.toy.store import ATTACKS, MULTISTART, Pixels
from brittle.report.formats import BLANK, Cell, Table

DISAGREEMENT = 1.2  # a search whose mean is this many times the least distance hasn't converged


def toy_text(values: pd.DataFrame, images: Pixels, attacks: Sequence[str]) -> str:
    apart = np.linalg.norm(images[0] - images[1])
    sentences = [
        "Each network is trained on these two images alone, once for each seed. A smaller "
        f"distance means a less robust network. The images are {apart:.1f} apart, so no network's "
        f"true mean distance can exceed {apart / 2:.1f}. A shift-invariant network keeps its "
        "accuracy and margin when the stripe moves, and the paper expects its perturbation to "
        "repeat the other class's stripe across the image."
    ]
    if MULTISTART in attacks:
        sentences.append(
            "The least distance is the closest example of any search, including one from many "
            "starts. C&W and DDN start only from the image, as in the paper."
        )
    else:
        sentences.append(
            "No multistart search ran, so the least distances may be far too large. Run the "
            "command with toy.starts above 0 to add it."
        )
    for row in values[(values.metric == "learnt") & (values.value < 1)].itertuples():
        failed = round(row.n * (1 - row.value))
        sentences.append(
            f"The {row.model} network didn't learn the images with {failed} of {row.n} seeds, "
            "which are left out."
        )
    for row in values[(values.metric == "not_found") & (values.value > 0)].itertuples():
        sentences.append(
            f"{ATTACKS[row.condition]} found no example in {row.value:.0f} of its searches on the "
            f"{row.model} network, and those seeds are left out of its mean."
        )
    best = values[values.metric == "least_distance"].set_index("model")
    for row in values[values.metric == "mean_distance"].itertuples():
        if row.n == best.n[row.model] and row.value > DISAGREEMENT * best.value[row.model]:
            sentences.append(
                f"{ATTACKS[row.condition]} didn't converge on the {row.model} network: go by the "
                "least distance."
            )
    return " ".join(sentences)


def toy_tables(values: pd.DataFrame, radius: float, attacks: Sequence[str]) -> list[Table]:
    found = {(row.model, row.condition, row.metric): row for row in values.itertuples()}

    def table(name: str, caption: str, columns: dict[str, tuple[str, str]]) -> Table:
        rows = {
            m: [_cell(found.get((m, *key)), found[m, "", "learnt"].n) for key in columns.values()]
            for m in values.model.unique()
        }
        caption = f"Toy experiment: {caption}, with 95% intervals over the seeds"
        return Table(name, caption, list(columns), rows, corner="Network", layout="upright")

    distances = {
        "Least distance": ("", "least_distance"),
        "C&W": ("cw", "mean_distance"),
        "DDN": ("ddn", "mean_distance"),
        f"Fooled by PGD at {radius:g} (%)": ("pgd", "fooled"),
        "Parameters": ("", "parameters"),
        "Seeds that learnt": ("", "learnt"),
    }
    shifts = {
        "Right, any shift": ("", "shift_accuracy"),
        "Margin kept": ("", "shift_margin"),
        "Right, by whole patches": ("", "aligned_shift_accuracy"),
        "Margin kept there": ("", "aligned_shift_margin"),
    }
    outside = {ATTACKS[attack]: (attack, "outside_share") for attack in attacks}
    repeated = {ATTACKS[attack]: (attack, "repeated_share") for attack in attacks}
    energy = "% of a perturbation's energy"
    return [
        table("toy", "mean L2 distance to an adversarial example", distances),
        table("toy-shifts", "shifted stripes in %, where guessing gets 50 right", shifts),
        table("toy-outside", f"{energy} outside the two stripes", outside),
        table("toy-repeated", f"{energy} in repeats of the other class's stripe", repeated),
    ]


def _cell(row: Any, seeds: int) -> Cell:
    if row is None:
        return BLANK
    if row.metric == "parameters":
        return Cell(f"{row.value:.2f}M")
    if row.metric == "learnt":
        return Cell(f"{row.value * row.n:.0f} of {row.n}")
    value, low, high = (
        f"{number:.2f}" if row.metric.endswith("distance") else f"{100 * number:z.1f}"
        for number in (row.value, row.low, row.high)
    )
    if row.n == 1:
        return Cell(value, "n = 1")
    interval = f"{low} to {high}" if low.startswith("-") else f"{low}–{high}"
    return Cell(value, interval + (f", n = {row.n}" if row.n != seeds else ""))
