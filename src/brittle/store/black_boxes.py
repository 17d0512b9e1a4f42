"""black_boxes.json: what identifies each model whose weights Brittle doesn't hold as tensors."""

from pydantic import BaseModel, TypeAdapter

from brittle.store.run import RunStore

FILE = "black_boxes.json"


class BlackBoxEntry(BaseModel):
    weights_files: dict[str, str] = {}  # the SHA-256 of each file that an ONNX graph refers to
    blends: dict[str, int] = {}  # its answer for the mean of each image and the next one


ENTRIES = TypeAdapter(dict[str, BlackBoxEntry])


def stored_black_boxes(store: RunStore) -> dict[str, BlackBoxEntry]:
    return store.read(FILE, ENTRIES.validate_json) or {}


def save_black_boxes(store: RunStore, entries: dict[str, BlackBoxEntry]) -> None:
    if entries:
        store.files.write(FILE, ENTRIES.dump_json(stored_black_boxes(store) | entries))
