"""Makes users' text safe to use as a file name or to print on a terminal."""

import re
from pathlib import Path

from brittle.core.seeding import keyed_seed

# In a note, it starts the names of the user's files, which stay out of what is passed on.
FILES_ARE = " The files are "
CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def file_stem(name: str) -> str:
    """Make a readable file name that is unique to `name` and can't point outside its folder."""
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', name)[-40:].strip('_')}-{keyed_seed(name) >> 15:012x}"


def is_dataset_id(text: str, folder: Path) -> bool:
    """Whether the text reads as the Hub's OWNER/NAME, and not as a path from this folder."""
    is_file = re.search(r"\.(csv|tsv|txt|parquet|np[yz]|tar|t?gz|zip|bin)$", text, re.IGNORECASE)
    found = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", text, re.ASCII)
    return bool(found and not is_file and not (folder / found[1]).exists())


def printable(text: str) -> str:
    """Replace the control characters that a terminal would obey."""
    return CONTROLS.sub("\ufffd", text)
