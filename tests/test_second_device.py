"""Runs every study on a pretended GPU, and notices each tensor that is on the wrong side."""

import traceback

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from toys import convnet, labelled, run

from brittle.studies import STUDIES

CUDA = torch.device("cuda", 0)
ANY_DEVICE = ("_parse_to", "device", "__set__", "_has_compatible_shallow_copy_type")


def storage(tensor):
    return getattr(tensor, "plain", tensor).untyped_storage()  # a proof's trace wraps its tensors


def is_there(tensor):
    return getattr(storage(tensor), "pretended", False)


def put_there(output):
    for tensor in tree_leaves(output):
        if isinstance(tensor, torch.Tensor):
            storage(tensor).pretended = True
    return output


class PretendedGpu(TorchFunctionMode):
    """Everything stays on the CPU, and a mark on a tensor's storage says where it would be."""

    def __init__(self):
        super().__init__()
        self.faults = set()

    def __torch_function__(self, function, _, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            answers = {"device": CUDA, "is_cpu": False, "is_cuda": True}
            wanted = getattr(function.__self__, "__name__", "")
            return answers[wanted] if wanted in answers and is_there(args[0]) else function(*args)
        if name in ANY_DEVICE:
            return function(*args, **kwargs)
        if name in ("to", "cpu"):
            return self._move(function, args[0], list(args[1:]), kwargs)
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        there = any(map(is_there, tensors))
        if there and self._is_fault(name, tensors):
            frames = (f for f in traceback.extract_stack() if "brittle" in f.filename)
            self.faults.add((name, *(f"{f.filename}:{f.lineno}" for f in frames)))
        if kwargs.get("device") is not None:
            there, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", "cpu"
        output = function(*args, **kwargs)
        return put_there(output) if there else output

    def _is_fault(self, name, tensors):
        if name in ("__getitem__", "__setitem__"):  # an index may stay on the host
            return not is_there(tensors[0])
        mixed = any(tensor.ndim and not is_there(tensor) for tensor in tensors)
        return name in ("numpy", "__array__") or (mixed and name != "__deepcopy__")

    def _move(self, function, tensor, args, kwargs):
        there = is_there(tensor) and function.__name__ == "to"
        if args and isinstance(args[0], torch.Tensor):
            there = is_there(args[0])
        elif args and isinstance(args[0], str | torch.device):
            there, args[0] = torch.device(args[0]).type == "cuda", "cpu"
        moved = function(tensor, *args, **kwargs)
        moved = moved if there == is_there(tensor) else moved.clone()
        return put_there(moved) if there else moved


def test_the_pretence_catches_a_mix_up():
    with PretendedGpu() as gpu:
        torch.ones(2, device="cuda") + torch.ones(2)
        torch.ones(2).to("cuda").numpy()
        torch.ones(2).to("cuda").cpu().numpy()
    assert sorted(fault[0] for fault in gpu.faults) == ["add", "numpy"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("norm", "studies"), [("linf", list(STUDIES)), ("l2", "quick,fmn,autoattack")]
)
def test_no_study_mixes_devices(norm, studies, monkeypatch, few_rounds, no_report, short_probe):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a pretended GPU")
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10**9, 10**9))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr("brittle.core.generators._has_generator", lambda _: False)
    monkeypatch.setattr("brittle.runner.precision.REPAYS", 0)
    short = {"steps": 5, "queries": 40, "probes": 5, "batches": 2, "rounds": 2, "targets": 2}
    settings = {"corruptions.names": "all", "corruptions.severities": "1,4", "fourier.grid": 3}
    for name, study in STUDIES.items():
        settings |= {f"{name}.{s.key}": short[s.key] for s in study.settings() if s.key in short}
    models, data = dict.fromkeys("ab", convnet()), labelled(convnet(), 3)
    how = {"device": "cuda", "compile": False, "export": "png", "out": "run", "norm": norm}
    with PretendedGpu() as gpu:
        records = run(models, data, studies, settings=settings, **how).records
    assert not gpu.faults
    assert set(records.status) <= {"ok", "not_found"}
