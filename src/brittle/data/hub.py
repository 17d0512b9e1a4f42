"""Datasets on the Hugging Face Hub, of which one split's files are downloaded."""

from contextlib import suppress
from functools import partial
from pathlib import Path

import huggingface_hub
from huggingface_hub import HfApi

from brittle.core.errors import BrittleError, gist, some_of
from brittle.data.choices import Choices
from brittle.data.shards import SHARD, Shards, open_shards, pick_shards, shard_files
from brittle.data.source import Source
from brittle.data.splits import split_of

REVISIONS = ("main", "refs/convert/parquet")  # the second is the Hub's copy of another format


def open_hub(name: str, choices: Choices, near: str) -> Source:
    """Open a dataset by its id. `near` offers the local paths that may have been meant."""
    try:
        snapshot, shards = _download(HfApi(), name, choices)
    except BrittleError:
        raise
    except Exception as error:  # the Hub's client raises those of its HTTP library too
        raise BrittleError(
            f"There is no folder or file {name!r}, and the Hugging Face Hub didn't serve such a "
            f"dataset.{near} Check the spelling and the network, and log in if it is gated. "
            f"A rerun keeps the files that arrived. ({gist(error)})"
        ) from error
    return open_shards(name, snapshot, shards)


def _download(api: HfApi, name: str, choices: Choices) -> tuple[Path, Shards]:
    try:
        revision, listed = _listing(api, name)
    except Exception:
        if not (snapshot := _cached(api, name)):
            raise
        return snapshot, _cached_shards(name, snapshot, choices)
    shards = _pick(name, listed, choices)
    fetch = partial(api.hf_hub_download, name, repo_type="dataset", revision=revision)
    first, *rest = shards.files
    snapshot = Path(str(fetch(first))).parents[first.count("/")]
    with suppress(OSError):  # a shared cache may be read-only
        _list_file(snapshot).write_text("\n".join(listed), encoding="utf-8")
    for file in rest:
        fetch(file)
    return snapshot, shards


def _listing(api: HfApi, name: str) -> tuple[str, list[str]]:
    for revision in REVISIONS:
        if files := shard_files(api.list_repo_files(name, repo_type="dataset", revision=revision)):
            return revision, files
    raise BrittleError(f"The dataset {name} has no parquet or tar files. Give a local copy.")


def _pick(name: str, files: list[str], choices: Choices) -> Shards:
    shards = pick_shards(name, files, choices)
    folder = shards.files[0].rpartition("/")[0]
    if "/partial-" in folder and "partial" not in (choices.split or ""):
        raise BrittleError(
            f"The Hub has converted only the start of this split of {name}, so classes may be "
            f"missing. Give a local copy, or pass --split {folder} to measure on that part."
        )
    return shards


def _cached(api: HfApi, name: str) -> Path | None:
    for revision in REVISIONS:
        with suppress(OSError):  # with no pattern, it would ask for every split's files
            found = api.snapshot_download(
                name, repo_type="dataset", revision=revision, local_files_only=True,
                allow_patterns=[],
            )  # fmt: skip
            if _held(snapshot := Path(str(found))):
                return snapshot
    return None


def _held(snapshot: Path) -> list[str]:
    return shard_files([file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*")])


def _list_file(snapshot: Path) -> Path:
    """Where the commit's list of files is kept, so that it moves with the Hub's cache."""
    return snapshot.parents[1] / f"brittle-{snapshot.name}.txt"


def _cached_listing(name: str, snapshot: Path) -> list[str]:
    with suppress(OSError):
        return _list_file(snapshot).read_text(encoding="utf-8").splitlines()
    with suppress(Exception):  # `hf download` keeps a list too, in recent versions
        tree = huggingface_hub.get_cached_repo_tree(
            name, repo_type="dataset", revision=snapshot.name
        )
        return shard_files([file.path for file in tree])
    return []


def _cached_shards(name: str, snapshot: Path, choices: Choices) -> Shards:
    """The split that the Hub would have served, if the cache is known to hold all of it."""
    listed, held = _cached_listing(name, snapshot), _held(snapshot)
    files, _, notes = shards = _pick(name, listed or held, choices)
    if missing := sorted(set(files) - set(held)):
        raise BrittleError(
            f"The Hub didn't answer, and the cache lacks {len(missing)} of the {len(files)} files "
            f"of this split of {name}: {some_of(missing, 3)}. Run this again with a network."
        )
    unasked = split_of(files[0]) == "train" and not choices.split
    if not listed and (unasked or not SHARD.fullmatch(files[0])):
        raise BrittleError(
            f"The Hub didn't answer, and the cache doesn't say which files {name} has. Run this "
            f"once with a network, or pass --data {snapshot} to measure on those that are there."
        )
    notes.append(f"The Hub didn't answer, so {name} was read from the cache.")
    return shards
