"""What a `brittle paper` folder holds: its runs, and paper.json, which marks it as one."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from brittle.analysis.analyse import Analysis, analyse
from brittle.paper.toy.results import Toy, read_toy
from brittle.store.files import DiskFiles
from brittle.store.run import PAPER_FILE, RunStore

# The folder itself holds the run on the NeurIPS images. These are inside it.
IMAGENET, IMAGENET_C, TOY = "imagenet", "imagenet-c", "toy"


class PaperRecord(BaseModel):
    unavailable: dict[str, str] = {}  # why each of these models couldn't be loaded
    protocol: dict[str, dict[str, Any]] = {}  # the paper's settings, by study
    one_recipe: bool = False  # the run is of the packaged models, and not of the paper's


def read_paper(store: RunStore) -> PaperRecord | None:
    return store.read(PAPER_FILE, PaperRecord.model_validate_json)


def save_paper(store: RunStore, record: PaperRecord) -> None:
    store.files.write(PAPER_FILE, record.model_dump_json(indent=2).encode())


@dataclass(frozen=True)
class Evidence:
    record: PaperRecord
    main: Analysis | None  # on the NeurIPS images
    imagenet: Analysis | None
    imagenet_c: Analysis | None
    toy: Toy | None

    @property
    def runs(self) -> list[Analysis]:
        return [run for run in (self.main, self.imagenet, self.imagenet_c) if run]

    def run_with(self, studies: Sequence[str]) -> Analysis | None:
        """The run that has one of these studies, and by preference on the paper's own images."""
        own = {"classwise": self.imagenet, "corruptions": self.imagenet_c}
        for study in studies:
            if (run := own.get(study)) and study in run.records.studies:
                return run
        return self.main or next(iter(self.runs), None)

    @property
    def models(self) -> list[str]:
        return list({name: None for run in self.runs for name in run.manifest.models})


def gather_evidence(folder: Path, record: PaperRecord) -> Evidence:
    def run(path: Path) -> Analysis | None:
        store = RunStore(DiskFiles(path), str(path))
        return analyse(store) if store.files.has("run.json") else None

    main, imagenet, imagenet_c = (run(folder / name) for name in ("", IMAGENET, IMAGENET_C))
    return Evidence(record, main, imagenet, imagenet_c, read_toy(folder / TOY))
