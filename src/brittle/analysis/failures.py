"""failures.csv: each wrong answer, by the image's name and the classes' names."""

from collections.abc import Iterator

import pandas as pd

from brittle.analysis.analyse import Analysis
from brittle.analysis.grids import Grid
from brittle.core.records import SHIFTS, Description
from brittle.store.pictures import attacked_file, picture_file

COLUMNS = ["model", "study", "condition", "norm", "eps", "image", "label", "prediction"]
COLUMNS += ["confidence", "distance", "original"]
FLIPPED = "flipped"  # the study of the images on which an export and its original disagree
SHOWN = 600  # failures in images.html, shared among the models and the studies


def failures(analysis: Analysis) -> Iterator[pd.DataFrame]:
    """Yield each model's failures in each measurement, the most confident first.

    An image that is wrong when clean stands only as that. A corruption has its mildest severity
    that fails, and a threat its closest example.
    """
    for model in analysis.records.models:
        for rows in _of_model(analysis, model):
            if len(rows):
                yield rows.sort_values("confidence", ascending=False, kind="stable")


def failure_table(analysis: Analysis) -> Iterator[pd.DataFrame]:
    """The parts of failures.csv, which also has each image's slices. The first has no rows."""
    slicing = analysis.slicing
    columns = {by: its for by, its in slicing.columns.items() if by != slicing.of_classes}
    slices = pd.DataFrame(columns, dtype=object).rename(
        columns=lambda by: f"{by} (slice)" if by in COLUMNS else by
    )
    yield pd.DataFrame(columns=[*COLUMNS, *slices])
    for rows in failures(analysis):
        own = slices.reindex(rows.image.where(rows.study != SHIFTS)).set_axis(rows.index)
        yield pd.concat([rows[COLUMNS], own], axis=1)


def shown_failures(analysis: Analysis) -> pd.DataFrame:
    """The sample for images.html: the most confident of each model's failures in each study.

    `among` counts the failures that each was picked from. `picture` names the file of what the
    model was shown, and `clean_picture` that of the image before any change.
    """
    stored = set(analysis.store.files.list("pictures", deep=True))
    parts = [_with_pictures(rows.assign(among=len(rows)), stored) for rows in failures(analysis)]
    if not parts:
        return pd.DataFrame(columns=[*COLUMNS, "key", "among", "picture", "clean_picture", "part"])
    rows = pd.concat([part.assign(part=n) for n, part in enumerate(parts)], ignore_index=True)
    shown = rows.loc[rows.groupby("part").cumcount().sort_values(kind="stable").index[:SHOWN]]
    return shown.sort_values("confidence", ascending=False, kind="stable")


def _with_pictures(rows: pd.DataFrame, stored: set[str]) -> pd.DataFrame:
    """The first of one part's rows. An attack's pixels can't be made again, so stored ones lead."""
    first, files = rows.iloc[0], list[str]()
    if first.norm:
        each = zip(rows.key, rows.image, rows.eps, strict=True)
        files = [attacked_file(k, first.model, i, None if pd.isna(e) else e) for k, i, e in each]
        rows = rows.assign(picture=files)
        rows = pd.concat([rows[rows.picture.isin(stored)], rows[~rows.picture.isin(stored)]])
    rows = rows[:SHOWN]
    clean = [picture_file("clean", image) for image in rows.image]
    if first.study in ("clean", FLIPPED):
        return rows.assign(picture="", clean_picture=clean)
    if not first.norm:
        each = zip(rows.key, rows.image, rows.condition, strict=True)
        rows = rows.assign(picture=[picture_file(*place) for place in each])
    return rows.assign(clean_picture="" if first.study == SHIFTS else clean)


def _of_model(analysis: Analysis, model: str) -> Iterator[pd.DataFrame]:
    records, trust = analysis.records, analysis.trust
    names = pd.Series(analysis.output_names[model])

    def named(rows: pd.DataFrame, description: Description) -> pd.DataFrame:
        classes = {key: rows[key].map(names) for key in ("label", "prediction")}
        return rows.assign(**classes, key=description.key, original="")[[*COLUMNS, "key"]]

    if trust.causes(description := analysis.clean.description, [model]):
        return
    clean = records.of(description, model)
    wrong = pd.Index(clean.image[clean.correct.eq(False)] if analysis.has_clean else [])
    if analysis.has_clean:
        yield named(clean[clean.correct.eq(False)], description)
    if model in analysis.exports:
        answers = analysis.exports[model]
        flipped = answers.original[answers.given != answers.original]
        rows = named(clean[clean.image.isin(flipped.index)], description)
        yield rows.assign(study=FLIPPED, original=rows.image.map(flipped))

    for grid in analysis.grids:
        if grid.type.lists_failures and model in grid.models:
            parts = _under_conditions(
                analysis, grid, model, wrong[:0] if grid.is_shifted else wrong
            )
            yield pd.concat([named(rows, grid.description) for rows in parts], ignore_index=True)
    for worst in analysis.worst_cases:
        attacks = [
            curve.description
            for curve in analysis.all_attacks
            if curve.description.norm == worst.description.norm and model in curve.models
        ]
        examples = [
            named(rows, attack).assign(size=rows.eps.fillna(rows.distance))
            for attack in attacks
            for every in records.by_file(attack, model)
            for rows in [every[every.attack != ""]]
        ]
        if examples:
            closest = pd.concat(examples, ignore_index=True).sort_values("size", kind="stable")
            yield closest.drop_duplicates("image")


def _under_conditions(
    analysis: Analysis, grid: Grid, model: str, wrong: pd.Index
) -> Iterator[pd.DataFrame]:
    for rows in analysis.records.by_file(grid.description, model):
        rows = rows[rows.correct.eq(False) & (wrong.get_indexer(rows.image) < 0)]
        rows = rows.sort_values("condition", kind="stable")
        corruption = rows.condition.str.replace(r"/\d$", "", regex=True)
        yield rows[~pd.DataFrame({"image": rows.image, "name": corruption}).duplicated()]
