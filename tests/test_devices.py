"""What differs on a GPU, as far as a CPU can show it."""

from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from toys import Wrapped, linear

from brittle import BrittleError
from brittle.analysis.groups import Groups
from brittle.config.models import ModelSpec
from brittle.engine.device import true_fp32
from brittle.models import load_model
from brittle.runner import memory

CPU = torch.device("cpu")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("precision", ["high", "medium"])
def test_the_callers_matmul_precision_is_off_in_a_run_and_back_after_it(device, precision):
    def flags():
        kinds = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
        return torch.get_float32_matmul_precision(), *(kind.fp32_precision for kind in kinds)

    torch.set_float32_matmul_precision(precision)
    try:
        before = flags()
        with true_fp32(torch.device(device)):
            assert flags() == ("highest", "ieee", "ieee")
        assert flags() == before
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_model_with_a_numpy_step_gets_a_batch_size(monkeypatch):
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10**9, 10**9))
    model = Wrapped(linear(), lambda net, images: net(torch.from_numpy(images.numpy())))
    for options in ({}, {"surrogate": linear()}):
        loaded = memory.set_up(
            load_model("m", ModelSpec(model=model, **options)), (3, 8, 8), CPU, 8
        )
        memory._fit_batch(loaded)
        assert loaded.batch_size == 8


def test_a_cudnn_plan_that_does_not_fit_halves_the_batch_and_is_quoted_at_last():
    def work():
        raise RuntimeError("GET was unable to find an engine to execute this computation")

    loaded = memory.set_up(load_model("m", ModelSpec(model=linear())), (3, 8, 8), CPU, 2)
    assert not memory.fits(work, loaded) and loaded.batch_size == 1
    with pytest.raises(BrittleError, match=r"one image.*unable to find an engine"):
        memory.fits(work, loaded)


def test_a_member_whose_gradient_rounds_otherwise_is_still_a_copy():
    probes = {"a": [1.0, 2.0, 3.0], "again": [1.0, 2.0, 3.00001], "other": [1.0, -2.0, 3.0]}
    models = {n: SimpleNamespace(group="g", fingerprint="f", probe=p) for n, p in probes.items()}
    clean = pd.DataFrame({"model": list(probes), "prediction": 0})
    assert Groups(SimpleNamespace(models=models), clean).copies == {"again": "a"}
