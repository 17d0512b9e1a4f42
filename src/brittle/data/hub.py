"""Datasets on the Hugging Face Hub, of which one split's files are downloaded."""

from pathlib import Path

from huggingface_hub import HfApi

from brittle.core.errors import BrittleError, gist
from brittle.data.choices import Choices
from brittle.data.shards import open_shards, shard_files
from brittle.data.source import Source

CONVERTED = "refs/convert/parquet"  # the Hub's own copy of a dataset in another format
PARTIAL = "The Hub has converted only the start of this split, so classes may be missing."


def open_hub(name: str, choices: Choices, near: str) -> Source:
    """Open a dataset by its id. `near` offers the local paths that may have been meant."""
    try:
        files, notes = _download(HfApi(), name, choices)
    except BrittleError:
        raise
    except Exception as error:  # the Hub's client raises those of its HTTP library too
        raise BrittleError(
            f"There is no folder or file {name!r}, and the Hugging Face Hub didn't serve such a "
            f"dataset.{near} Check the spelling and the network, and log in if it is gated. "
            f"A rerun keeps the files that arrived. ({gist(error)})"
        ) from error
    source = open_shards(name, files, choices)
    source.notes += notes
    return source


def _download(api: HfApi, name: str, choices: Choices) -> tuple[list[Path], list[str]]:
    try:
        revision, listed = _listing(api, name)
    except Exception:
        if not (folder := _cached(api, name)):
            raise
        held = [file.relative_to(folder).as_posix() for file in folder.rglob("*")]
        files, notes = choices.shards(name, shard_files(held))
        notes.append(f"The Hub didn't answer, so the cached {files[0]} and its split were read.")
        return [folder / file for file in files], notes
    files, notes = choices.shards(name, listed)
    paths = [api.hf_hub_download(name, f, repo_type="dataset", revision=revision) for f in files]
    if "/partial-" in files[0]:
        notes.append(PARTIAL)
    return [Path(str(path)) for path in paths], notes


def _listing(api: HfApi, name: str) -> tuple[str, list[str]]:
    for revision in ("main", CONVERTED):
        if files := shard_files(api.list_repo_files(name, repo_type="dataset", revision=revision)):
            return revision, files
    raise BrittleError(f"The dataset {name} has no parquet or tar files. Give a local copy.")


def _cached(api: HfApi, name: str) -> Path | None:
    for revision in ("main", CONVERTED):
        try:
            found = api.snapshot_download(
                name, repo_type="dataset", revision=revision, local_files_only=True
            )
        except OSError:
            continue
        if shard_files([file.name for file in Path(str(found)).rglob("*")]):
            return Path(str(found))
    return None
