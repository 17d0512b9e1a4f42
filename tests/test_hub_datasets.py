"""Dataset ids, against a stand-in for the Hugging Face Hub on the loopback address."""

import hashlib
import json
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import HfApi, constants, hf_hub_download, hf_hub_url, snapshot_download
from published import NAMES, examples, holds, opened, parquet

from brittle import BrittleError

IMAGES, LABELS = examples()
NAMED = [NAMES[label] for label in LABELS]
COMMITS = {"main": "a" * 40, "refs/convert/parquet": "b" * 40}


@pytest.fixture
def hub(loopback, monkeypatch, tmp_path):
    """Serves the dataset owner/set, whose revisions are folders of `hub.folder`."""

    def answer(request):
        path = unquote(urlsplit(request.path).path).replace(COMMITS["main"], "main")
        body, commit = None, ""
        for revision, sha in COMMITS.items():
            root = loopback.folder / revision
            files = {str(f.relative_to(root)): f for f in root.rglob("*") if f.is_file()}
            if path == f"/api/datasets/owner/set/tree/{revision}":
                listed = [{"type": "file", "path": name, "size": 1, "oid": sha} for name in files]
                body = json.dumps(listed).encode()
            elif path == f"/api/datasets/owner/set/revision/{revision}":
                body = json.dumps({"id": "owner/set", "sha": sha}).encode()
            elif file := files.get(path.removeprefix(f"/datasets/owner/set/resolve/{revision}/")):
                body, commit = file.read_bytes() or None, sha  # an empty one fails to arrive
        request.send_response(404 if body is None else 200)
        request.send_header("Content-Length", len(body or b""))
        request.send_header("ETag", hashlib.sha256(body or b"").hexdigest())
        request.send_header("X-Repo-Commit", commit)
        request.end_headers()
        if request.command == "GET":
            request.wfile.write(body or b"")

    for method in ("do_GET", "do_HEAD"):
        monkeypatch.setattr(loopback.RequestHandlerClass.func, method, answer)
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, loopback.address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", loopback.address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    for address in (HfApi().endpoint, hf_hub_url("owner/set", "a", repo_type="dataset")):
        assert address.startswith(loopback.address)
    return loopback


@pytest.fixture
def unplug(hub, monkeypatch):
    def stop():
        hub.shutdown()
        hub.server_close()
        monkeypatch.setattr("time.sleep", lambda _: None)  # the client retries for 23 s

    return stop


def test_only_one_split_is_downloaded_and_the_cache_serves_without_a_network(hub, unplug):
    parquet(hub.folder / "main/text/train-00000-of-00001.parquet", IMAGES[:3], label=LABELS[:3])
    parquet(hub.folder / "main/text/test-00000-of-00001.parquet", IMAGES, label=LABELS)
    assert holds("owner/set", IMAGES, NAMED)
    assert not any("train" in path for path in hub.asked)
    assert holds("owner/set", IMAGES[:3], NAMED[:3], split="train")
    unplug()
    assert holds("owner/set", IMAGES, NAMED)
    assert "didn't answer" in opened("owner/set").notes[-1]


def test_a_dataset_in_another_format_is_read_from_the_hubs_parquet_copy(hub):
    file = hub.folder / "refs/convert/parquet/default/partial-test/0000.parquet"
    parquet(file, IMAGES, label=LABELS)
    with pytest.raises(BrittleError, match=r"only the start.*--split default/partial-test"):
        opened("owner/set")
    assert holds("owner/set", IMAGES, NAMED, split="default/partial-test")


def test_half_a_split_in_the_cache_is_refused(hub, unplug):
    parquet(hub.folder / "main/test/0000.parquet", IMAGES, label=LABELS)
    (hub.folder / "main/test/0001.parquet").touch()
    with pytest.raises(BrittleError, match="A rerun keeps the files"):
        opened("owner/set")
    unplug()
    with pytest.raises(BrittleError, match=r"lacks 1 of the 2 files.*test/0001\.parquet"):
        opened("owner/set")


@pytest.mark.parametrize("fetched", ["test", "train"])
def test_a_split_that_was_fetched_ahead_serves_offline_if_it_is_the_one(fetched, hub, unplug):
    for split in ("train", "test"):
        parquet(hub.folder / f"main/{split}/0000.parquet", IMAGES, label=LABELS)
    snapshot_download("owner/set", repo_type="dataset", allow_patterns=f"{fetched}/*")
    unplug()
    assert holds("owner/set", IMAGES, NAMED, split=fetched)
    if fetched == "train":
        with pytest.raises(BrittleError, match="the cache lacks 1 of the 1 files"):
            opened("owner/set")


def test_a_cache_with_no_list_of_files_serves_only_shards_that_count_themselves(hub, unplug):
    for file in ("test/0000.parquet", "val-00000-of-00001.parquet"):
        parquet(hub.folder / "main" / file, IMAGES, label=LABELS)
        hf_hub_download("owner/set", file, repo_type="dataset")
    unplug()
    assert holds("owner/set", IMAGES, NAMED, split="val")
    with pytest.raises(BrittleError, match="doesn't say which files"):
        opened("owner/set", split="test")


def test_an_unknown_id_is_named_and_a_mistyped_path_asks_no_server(hub):
    with pytest.raises(BrittleError, match=r"'owner/sat', and the Hugging Face Hub didn't serve"):
        opened("owner/sat")
    hub.asked.clear()
    for path in ("served/val", "owner/set.parquet", "./owner/set"):
        with pytest.raises(BrittleError, match="no folder or file"):
            opened(path)
    assert not hub.asked
