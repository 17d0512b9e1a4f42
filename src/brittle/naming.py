"""File names made from users' text."""

import re

from brittle.seeding import keyed_seed


def file_stem(name: str) -> str:
    """Readable, distinct, and unable to leave its folder."""
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', name)[-40:].strip('_')}-{keyed_seed(name) >> 15:012x}"
