"""An export against its original: how often the two give the same answer."""

from collections.abc import Iterator

import pandas as pd

from brittle.analysis.curves import Curve
from brittle.analysis.summary import Row, count, row, share
from brittle.store.manifest import Manifest


def answers_of_exports(
    manifest: Manifest, clean: pd.DataFrame, names: dict[str, list[str]]
) -> dict[str, pd.DataFrame]:
    """For each export, by image: its class as `given`, and its original's as `original`.

    `clean` holds the clean records, and `names` each model's name for each output.
    """

    def given(model: str) -> pd.Series:
        return (
            clean[clean.model == model].set_index("image").prediction.map(pd.Series(names[model]))
        )

    return {
        name: pd.DataFrame({"given": given(name), "original": given(model.reference)}).dropna()
        for name, model in manifest.models.items()
        if model.reference in manifest.models
    }


def agreement(answers: pd.DataFrame) -> pd.Series:
    return (answers.given == answers.original).astype(float)


def agreement_rows(exports: dict[str, pd.DataFrame], clean: Curve) -> Iterator[Row]:
    for model in (model for model in exports if model in clean.models):
        answers = exports[model]
        same = agreement(answers[answers.index.isin(clean.models[model].right.index)])
        yield row(clean.description, model, share("agreement", same))
        yield row(clean.description, model, count("flipped", same == 0))
