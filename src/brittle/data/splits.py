"""The words that name a split, and the columns of a table that assign its rows to splits."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from brittle.data.sheet_text import plain_cell

if TYPE_CHECKING:
    from pandas import DataFrame, Series

SPLITS = {
    **dict.fromkeys(("train", "training", "trainval", "trn"), "train"),
    **dict.fromkeys(("validation", "validate", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k", "eval", "evaluation"), "test"),
    **dict.fromkeys(("holdout", "heldout", "tst"), "test"),
}
BLANK = "(blank)"
MOST_SPLITS = 12  # a column with more values names splits only if its heading says so
HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")  # as in PublicTest
WORD = "|".join(SPLITS)
# These match a heading's words, joined by spaces.
SPLIT_HEADING = re.compile(
    rf"(.* )?((data|k)?(split|fold)s?|partition|subset)( (name|id|idx|index|type|no))?"
    rf"|((image|data|which) )?set( (name|id|type))?|({WORD})( or)?( ({WORD}))+"
)
MAYBE_HEADING = re.compile(r"(.* )?(usage|use|phase|stage|mode|dataset|group|role|purpose)")
FLAG_HEADING = re.compile(rf"((is|in|for|use|used) )*({WORD})( (set|split|data|image|img|flag))?")
TRUTH = dict.fromkeys(("true", "t", "yes", "y", "1", "x"), True)
TRUTH |= dict.fromkeys(("false", "f", "no", "n", "0"), False)


def words(name: str) -> list[str]:
    """A name's words in lower case, as `PublicTest`, `x_test2` and `testset` all have `test`."""
    name = HUMP.sub(" ", name).casefold()
    name = re.sub(r"(held|hold)[ _-]out", r"\1out", name)
    name = re.sub(rf"(?<![a-z])(is)?({WORD})(set|data)?(?![a-z])", r"\1 \2 \3", name)
    return re.findall(r"t10k|[^\W\d_]+", name)


def split_of(name: str) -> str:
    """`train`, `validation` or `test` if the name says so, or nothing."""
    return next((SPLITS[word] for word in reversed(words(name)) if word in SPLITS), "")


def is_split(name: str) -> bool:
    """Whether the name is a split's and says no more, as `val2017` does and `test tube` doesn't."""
    return bool(re.fullmatch(rf"({WORD})( (set|data|images))?", " ".join(words(name))))


def are_splits(names: Sequence[str]) -> bool:
    """Whether these different names are of splits. A `train` among vehicles is not."""
    named = [name for name in names if split_of(name)]
    plain = [name for name in named if is_split(name)]
    if 2 * len(named) > len(names):
        return plain == named or len(set(map(split_of, named))) > 1
    return len(set(map(split_of, plain))) > 1


def is_split_heading(heading: str) -> bool:
    plain = " ".join(words(heading))
    return bool(SPLIT_HEADING.fullmatch(plain) or FLAG_HEADING.fullmatch(plain))


def as_text(column: "Series") -> "Series":
    """A column's cells in lower case, with 1.0 as 1."""
    cells = column.astype("string").fillna("")
    plain = {cell: HUMP.sub("_", plain_cell(cell.strip())).lower() for cell in cells.unique()}
    return cells.map(plain).replace("", BLANK)


def split_columns(table: "DataFrame") -> list["Series"]:
    """Each row's split, once for every column that tells it. Flags count as one column."""
    found, flags = [], []
    for heading, column in table.items():
        if not is_split_heading(heading) and column.nunique() > MOST_SPLITS:
            continue
        plain, text = " ".join(words(heading)), as_text(column)
        if not (values := [value for value in text.unique() if value != BLANK]):
            continue
        is_flag = FLAG_HEADING.fullmatch(plain)
        if is_flag and TRUTH.keys() >= set(values):
            flags.append(text)
        elif (
            SPLIT_HEADING.fullmatch(plain)
            or (is_flag and plain.startswith("is "))
            or (MAYBE_HEADING.fullmatch(plain) and any(map(is_split, values)))
            or (are_splits(values) and not _may_be_ids(values, len(text)))
        ):
            found.append(text)
    return [*found, _flagged(flags)] if flags else found


def _may_be_ids(values: Sequence[str], rows: int) -> bool:
    """`test_01` may name an image, but a `val2017` that recurs beside `train2017` is a split."""
    kinds = set(map(split_of, values))
    if "train" in kinds and len(kinds) > 1 and 2 * len(values) <= rows:
        return False
    return not all(re.fullmatch(r"[^./\\]*[^\d./\\]", value) for value in values)


def unset_flags(table: "DataFrame") -> list[str]:
    """The flags for held-out rows, such as `is_valid`, that are blank in every row."""
    return [
        heading
        for heading, column in table.items()
        if FLAG_HEADING.fullmatch(" ".join(words(heading)))
        and split_of(heading) != "train"
        and (as_text(column) == BLANK).all()
    ]


def _flagged(flags: list["Series"]) -> "Series":
    """Each row's split by flags such as `is_valid`. A row that is flagged as training is so."""
    kinds = [split_of(flag.name) for flag in flags]
    rest = "train" if "train" not in kinds else "test" if len(flags) == 1 else BLANK
    splits = flags[0].map(lambda _: rest)
    for flag in flags:  # a blank means no, unless other cells say no
        if any(TRUTH.get(value) is False for value in flag.unique()):
            splits[flag == BLANK] = BLANK
    for flag in sorted(flags, key=lambda flag: split_of(flag.name) == "train"):
        splits[flag.isin([word for word in TRUTH if TRUTH[word]])] = split_of(flag.name)
    return splits


def split_folders(paths: Sequence[str]) -> list[str]:
    """Each file's split, if all lie in folders such as `train` and `test`."""
    folders = [path.rpartition("/")[0] for path in paths]
    splits = {
        folder: next((part.lower() for part in folder.split("/") if is_split(part)), "")
        for folder in set(folders)
    }
    kinds = set(map(split_of, splits.values()))
    return [splits[folder] for folder in folders] if len(kinds) > 1 and all(kinds) else []
