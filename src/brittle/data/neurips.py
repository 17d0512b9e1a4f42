"""The NeurIPS-2017 development set, downloaded a file at a time and checked."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path

import platformdirs
import pooch

from brittle.data.sheets import open_sheet
from brittle.data.source import FileSource, Item
from brittle.errors import BrittleError

ADDRESS = (
    "https://raw.githubusercontent.com/phibenz/robustness_comparison_vit_mlp-mixer_cnn/"
    "e6bb01f3ff1c98d2022a8c1a822985be6d47f279/"
)


def checksums() -> dict[str, str]:
    lines = files("brittle.data").joinpath("neurips2017.sha256").read_text().splitlines()
    return {name: digest for digest, name in map(str.split, lines)}


@dataclass(kw_only=True)
class RemoteSource(FileSource):
    remote: pooch.Pooch

    def fetch(self, items: Sequence[Item]) -> None:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda item: _fetch(self.remote, f"images/{item.id}.png"), items))


def download_neurips() -> RemoteSource:
    cache = Path(os.environ.get("BRITTLE_CACHE") or platformdirs.user_cache_dir("brittle"))
    address = os.environ.get("BRITTLE_NEURIPS_URL", ADDRESS).rstrip("/") + "/"
    folder = cache / "neurips2017"
    try:
        (folder / "images").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BrittleError(
            f"Can't make the cache {folder}: {error.strerror}. Set BRITTLE_CACHE to another folder."
        ) from error
    remote = pooch.create(folder, address, registry=checksums())
    local = replace(open_sheet(_fetch(remote, "images.csv")), name="neurips2017")
    return RemoteSource(**vars(local), remote=remote)


def _fetch(remote: pooch.Pooch, name: str) -> Path:
    pooch.get_logger().setLevel("WARNING")
    try:
        return Path(remote.fetch(name, downloader=pooch.HTTPDownloader(timeout=30)))
    except ValueError:
        cause = "what arrived has the wrong checksum, and was discarded"
    except OSError as error:
        response = getattr(error, "response", None)
        cause = error.strerror or "there is no network connection to it"
        if response is not None:
            cause = f"the server answered {response.status_code}"
    raise BrittleError(
        f"Can't download {remote.get_url(name)}: {cause}. To work without the network, give a "
        "local copy as --data FOLDER, where FOLDER holds images.csv and images/."
    )
