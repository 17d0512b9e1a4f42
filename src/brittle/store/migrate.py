"""Turns a folder of format 1 into one of format 2. No other module knows of format 1."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from brittle.core.naming import FILES_ARE, file_stem
from brittle.core.paths import last_name
from brittle.store.files import Files, parsed

Values = dict[str, Any]

# Set in run.json while its folder is being converted. The format beside it is already 2, so that
# an earlier release keeps out of the half-converted folder.
UNDER_WAY = "migration_under_way"
CONVERTED = ("run.json", "records/", "examples/", "adversarial/")
MODEL_KEYS = {
    "mode": "search_precision",
    "calibrated_for": "precision_chosen_for",
    "modes_used": "precisions_used",
}
# Format 1 left these settings out at their defaults.
TARGETABLE = {"fgsm", "pgd", "pgd_quick", "apgd", "cw", "ddn", "fmn", "sigma_zero", "strong"}
TARGETABLE |= {"square", "bandits", "boundary", "hopskipjump", "patch", "spatial", "spatial_fill"}
TARGETABLE |= {"classwise", "transfer", "universal"}
HALVED = {"pgd", "apgd", "autoattack", "classwise", "transfer", "universal"}
PGD_DEFAULTS = {"step_size": 0, "loss": "ce"}
DEFAULTS = {
    "pgd": PGD_DEFAULTS | {"restarts": 1},
    "pgd_quick": PGD_DEFAULTS | {"restarts": 1},
    "classwise": PGD_DEFAULTS,
    "transfer": PGD_DEFAULTS | {"momentum": 0, "diversity": 0, "kernel": 0},
}
# The warnings that format 1 kept among a model's notes. Saturated logits were no fault.
QUESTIONS = {
    "randomised": "Do its answers repeat?",
    "batch_dependent": "Is its answer the same alone and in a batch?",
    "softmax": "Does its output have usable scores?",
    "saturated": "Does its output have usable scores?",
    "surrogate": "Does its surrogate answer as it does?",
}


def migrated(files: Files, folder: str, records: pa.Schema) -> Files:
    """The folder's files as format 2 has them. `records` is the schema of its records."""
    old = parsed(files, folder, "run.json", json.loads)
    if isinstance(old, dict) and (old.get("format_version") == 1 or UNDER_WAY in old):
        return Migration(files, folder, records, old)
    return files


def migrated_toy(old: Values) -> Values:
    """The toy experiment's toy.json, as format 2 has it."""
    if old["format_version"] != 1:
        return old
    settings = {"starts": 0, "start_steps": 20} | old["settings"]
    return old | {"format_version": 2, "settings": settings}


class Migration(Files):
    """Converts each file as it is read, and the folder itself when the run first changes.

    A report only replaces files that are the same in both formats, so it converts nothing.
    """

    def __init__(self, files: Files, folder: str, records: pa.Schema, old: Values) -> None:
        self.files, self.folder, self.records, self.old = files, folder, records, old
        self.saved = False
        manifest = parsed(files, folder, "run.json", lambda content: _manifest(json.loads(content)))
        self.manifest = json.dumps(manifest, indent=2).encode()
        entries = old["measurements"].values()
        self.quick_norms = {entry["norm"] for entry in entries if _is_quick_pgd(entry)}
        self.efforts = {
            (entry["norm"], entry["condition"]): entry["settings"]["effort"]
            for entry in entries
            if entry.get("condition")
        }
        self.new_names = dict(self._renamed())
        self.old_names = {new: name for name, new in self.new_names.items()}

    def read(self, name: str) -> bytes | None:
        if self.saved:
            return self.files.read(name)
        if name == "run.json":
            return self.manifest
        if name in self.new_names:
            return None
        stored = self.old_names.get(name, name)
        if name.startswith("records/"):
            return parsed(self.files, self.folder, stored, self._records)
        if name.startswith("examples/") and stored != name:
            return parsed(self.files, self.folder, stored, self._example)
        return self.files.read(stored)

    def has(self, name: str) -> bool:
        return name in self.old_names or (name not in self.new_names and self.files.has(name))

    def list(self, folder: str, deep: bool = False) -> list[str]:
        return sorted({self.new_names.get(name, name) for name in self.files.list(folder, deep)})

    def write(self, name: str, content: bytes) -> None:
        self._save_before_changing(name)
        self.files.write(name, content)

    def remove(self, name: str) -> None:
        self._save_before_changing(name)
        self.files.remove(name)

    def move(self, name: str, new: str) -> None:
        self._save_before_changing(name)
        self.files.move(name, new)

    def _save_before_changing(self, changed: str) -> None:
        """Convert the folder. Each step can be repeated, so a kill at any point loses nothing."""
        if self.saved or not changed.startswith(CONVERTED):
            return
        marked = self.old | {"format_version": 2, UNDER_WAY: True}
        self.files.write("run.json", json.dumps(marked, indent=2).encode())
        for norm in self.quick_norms:
            # The exports go first, since a converted record names its file where that then is.
            for name in self.files.list(f"adversarial/pgd-{norm}", deep=True):
                self.files.move(name, _as_quick(name))
            for name in self.files.list("figures") + self.files.list("tables"):
                if name.partition("/")[2].startswith(f"pgd-{norm}"):
                    self.files.move(name, _as_quick(name))
        shards = [name for name in self.list("records") if name.endswith(".parquet")]
        for name in dict.fromkeys([*shards, *self.old_names]):
            self.files.write(name, self.read(name) or b"")
            if name in self.old_names:
                self.files.remove(self.old_names[name])
        self.files.write("run.json", self.manifest)
        self.saved, self.new_names, self.old_names = True, {}, {}

    def _renamed(self) -> Iterator[tuple[str, str]]:
        """Yield the old and the new name of each of quick PGD's records and examples."""
        for norm in self.quick_norms:
            starts = {f"records/pgd-{norm}-": f"records/pgd_quick-{norm}-"}
            for stem in map(file_stem, self.old["models"]):
                starts[f"examples/{stem}-pgd-{norm}-"] = f"examples/{stem}-pgd_quick-{norm}-"
            for name in self.files.list("records") + self.files.list("examples"):
                for start, new in starts.items():
                    if name.startswith(start):
                        yield name, new + name.removeprefix(start)

    def _records(self, content: bytes) -> bytes:
        table = pq.ParquetFile(pa.BufferReader(content)).read()
        if "effort" in table.schema.names:  # converted before a kill
            return content
        table = pa.concat_tables([self.records.empty_table(), table], promote_options="default")
        if len(table) and table["study"][0].as_py() in ("pgd", "strong"):
            table = pa.Table.from_pylist(list(map(self._record, table.to_pylist())), self.records)
        pq.write_table(table, converted := io.BytesIO())
        return converted.getvalue()

    def _example(self, content: bytes) -> bytes:
        arrays = dict(np.load(io.BytesIO(content)))
        arrays["record"] = json.dumps(self._record(json.loads(arrays["record"].item())))
        np.savez(converted := io.BytesIO(), **arrays)
        return converted.getvalue()

    def _record(self, row: Values) -> Values:
        if row["study"] == "strong" and (condition := row["condition"]):
            # The condition has only six digits, and the effort must equal the measurement's.
            effort = self.efforts.get((row["norm"], condition), float(condition.split()[1]))
            row |= {"round_passes": row["trace_queries"], "round_efforts": row["trace_distances"]}
            row |= {"effort": effort, "condition": ""}
            row |= {"trace_queries": None, "trace_distances": None}
        if row["norm"] in self.quick_norms:
            row |= {key: "pgd_quick" for key in ("study", "attack") if row[key] == "pgd"}
            if row["file"].startswith("adversarial/pgd-") and not self.files.has(row["file"]):
                row["file"] = _as_quick(row["file"])
        return row


def _as_quick(name: str) -> str:
    return name.replace("/pgd-", "/pgd_quick-", 1)


def _is_quick_pgd(entry: Values) -> bool:
    return bool(entry["study"] == "pgd" and entry["settings"]["quick"])


def _manifest(old: Values) -> Values:
    data = old["data"]
    data["name"] = last_name(data["name"])
    for note in data["notes"]:
        note["text"] = re.sub(r"^(Passed over .*? in all): ", rf"\1.{FILES_ARE}", note["text"])
    if data.get("bit_depth", 0) == 0:
        data |= {"bit_depth": 16, "depth_unchecked": True}
    models = {name: _model(model) for name, model in old["models"].items()}
    measurements = {
        key.replace("pgd", "pgd_quick") if _is_quick_pgd(entry) else key: _measurement(entry)
        for key, entry in old["measurements"].items()
    }
    old.pop(UNDER_WAY, None)
    return old | {"format_version": 2, "models": models, "measurements": measurements}


def _model(old: Values) -> Values:
    model = {MODEL_KEYS.get(key, key): value for key, value in old.items()}
    model |= {"notes": [], "checks": [], "remedies": {}, "origin": last_name(old["origin"])}
    for note in old["notes"]:
        if name := note.get("check") or note.get("caution"):
            # Its first sentence says what was found. The rest is advice for an earlier release.
            measured = note["text"].partition(". ")[0].removesuffix(".") + "."
            check = {"name": name, "question": QUESTIONS[name], "measured": measured}
            is_sigmoid = "single output" in measured  # whose class never changed
            check["of_gradient"] = name not in ("randomised", "batch_dependent") and not is_sigmoid
            # Attacks took the logarithm of a softmax, and the records show if that failed.
            is_harmless = name in ("saturated", "softmax") and not is_sigmoid
            model["checks"].append(check | {"passed": is_harmless})
        else:
            model["notes"].append(note)
    if draws := old.get("draws"):
        model["remedies"]["draws"] = f"averages each gradient over {draws} draws (EOT)"
    if surrogate := old.get("surrogate"):
        model["remedies"]["surrogate"] = f"uses {surrogate} in the backward pass (BPDA)"
    return model


def _measurement(old: Values) -> Values:
    entry = {key: value for key, value in old.items() if key != "condition"}
    study, settings = old["study"], dict(old["settings"])
    entry["settings"], revision = settings, settings.setdefault("revision", 1)
    if "code" in settings:  # a user's attack, whose digest covered less of its code
        return entry | {"code_unchecked": True}
    if study in TARGETABLE and not settings.get("saved"):
        for key, default in ({"target": ""} | DEFAULTS.get(study, {})).items():
            settings.setdefault(key, default)
    if study == "strong":
        entry["effort"] = settings["effort"]
    elif study == "square" and revision == 2:
        settings["fixed_schedule"] = False
    elif study == "boundary" and revision == 2:
        settings |= {"revision": 3, "original": True}
    elif _is_quick_pgd(old):
        entry |= {"study": "pgd_quick", "title": "Quick PGD", "attacks": ["pgd_quick"]}
    if (study in HALVED or old["kind"] == "spectrum") and settings.get("protocol") != "paper":
        stages = "the APGD stages of " if study == "autoattack" else ""
        entry["half_precision"] = stages + entry["title"]
    return entry
