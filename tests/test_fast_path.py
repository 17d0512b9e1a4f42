"""The parts made for a GPU, as far as a CPU can exercise them, and then on one if there is one."""

import json
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from toys import (
    Wrapped,
    brief,
    by_image,
    convnet,
    exact_distances,
    labelled,
    linear,
    run,
    run_unanalysed,
    seeded,
    shortest,
    slow_but,
)

from brittle import BrittleError
from brittle.attacks import ATTACKS
from brittle.config.models import ModelSpec
from brittle.core.access import Access
from brittle.data import open_source
from brittle.data.pixels import ImageSpace
from brittle.data.stream import PixelReader, ReadAhead, survey
from brittle.engine.device import choose_device, true_fp32
from brittle.engine.half_precision import HALVES, Halved
from brittle.engine.model import Model
from brittle.engine.pool import Pool
from brittle.models import load_model
from brittle.runner.precision_trial import is_faster
from brittle.studies import STUDIES

pytestmark = pytest.mark.usefixtures("no_report")

RADII = [0.001, 0.003, 0.01, 0.02]
gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def entry(folder="run"):
    return json.loads(Path(folder, "run.json").read_text())["models"]["m"]


@pytest.fixture
def fast_halves(monkeypatch):
    """As if half precision were quick here, and every run long enough for the trial."""
    monkeypatch.setattr("brittle.runner.precision_trial.is_faster", lambda *_: True)
    monkeypatch.setattr("brittle.runner.precision.REPAYS", 0)


@pytest.mark.parametrize(("images", "is_tried"), [(100, False), (200, True)])
def test_the_default_tries_half_precision_only_on_a_run_that_repays_the_trial(
    images, is_tried, monkeypatch
):
    asked = []
    monkeypatch.setattr("brittle.runner.precision_trial.is_faster", lambda _, p: asked.append(p))
    run_unanalysed(linear(), labelled(linear(), images), None, eps=[0.001 * n for n in range(1, 6)])
    assert bool(asked) == is_tried


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_pinned_half_search_is_used_recorded_and_judged_in_fp32(precision):
    model, kinds = linear(), set()

    def forward(net, images):
        kinds.add((images.dtype, images.requires_grad))
        return net(images)

    data = labelled(model, 60)
    results = run({"m": Wrapped(model, forward)}, data, eps=RADII, precision=precision, out="run")
    half = {"fp16": torch.float16, "bf16": torch.bfloat16}[precision]
    assert {kind for kind in kinds if kind[0] != torch.float32} == {(half, True)}
    assert np.array_equal(
        by_image(results, "pgd"), exact_distances(model, *data, "linf")[:, None] > RADII
    )
    assert entry()["search_precision"]["precision"] == precision
    assert f"ran in {precision}" in results.methods


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_papers_protocol_searches_in_fp32_whatever_was_asked_or_chosen_before():
    kinds = set()
    model = {"m": Wrapped(linear(), lambda net, images: kinds.add(images.dtype) or net(images))}
    given = {
        "data": labelled(linear(), 4),
        "settings": shortest(),
        "precision": "fp16",
        "out": "run",
    }
    run(model, studies="classwise", **given)
    assert kinds == {torch.float16, torch.float32}
    kinds.clear()
    run(
        model,
        studies=[name for name in STUDIES if name != "classwise"],
        protocol="paper",
        **given | {"settings": shortest() | {"universal.fit_images": 0}},
    )
    assert kinds == {torch.float32}


def test_loss_scaling_keeps_a_gradient_that_fp16_would_round_away():
    net = Wrapped(linear(), lambda inner, images: inner(images * 1e-3) * 1e-4)
    model, gradients = load_model("m", ModelSpec(model=net)), []
    for copy in (model, Halved(load_model("m", ModelSpec(model=net)), "fp16")):
        images = labelled(linear(), 2)[0].requires_grad_()
        gradients.append(torch.autograd.grad(copy(images)[:, 0].sum(), images)[0])
    assert gradients[0].abs().max() < 2**-25  # half of fp16's smallest number
    assert (gradients[0] - gradients[1]).norm() < 0.1 * gradients[0].norm()


@pytest.mark.usefixtures("fast_halves")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_half_precision_is_kept_only_at_radii_where_it_is_as_strong():
    def forward(_, images):
        """The rival gains from brighter pixels, and a little more close to one level of grey."""
        pixels = images.float()
        bump = -2 * (pixels - 0.50004).abs().clamp_max(1e-4)
        return torch.stack([0 * pixels + 1, pixels + bump], 1).mean((2, 3, 4)) * 1e2

    model = Wrapped(torch.nn.Identity(), forward)
    data = torch.full((4, 3, 8, 8), 0.5), torch.zeros(4).long()
    run({"m": model}, data, eps=[6e-5, 0.05], out="run")
    assert entry()["search_precision"]["least_radius"] == {"linf": 0.05}
    assert entry()["search_precision"]["least_radius_backward"] == {"linf": 6e-5}


@pytest.mark.parametrize(("precision", "error"), [("fp16", 2e-3), ("bf16", 2e-2)])
def test_a_half_backward_pass_keeps_the_logits_and_rounds_only_the_gradient(precision, error):
    def logits_and_gradient(network):
        images = labelled(convnet(), 6)[0].requires_grad_()
        logits = network(images)
        return logits, torch.autograd.grad(logits[:, 0].sum(), images)[0]

    def network():
        grouped = torch.nn.Conv2d(3, 3, 3, padding=2, dilation=2, groups=3)
        return torch.nn.Sequential(grouped, torch.nn.ReLU(inplace=True), convnet())

    logits, gradient = logits_and_gradient(seeded(network))
    found, rounded = logits_and_gradient(Halved(seeded(network), precision, backward_only=True))
    assert torch.equal(found, logits)
    assert 1e-5 < (rounded - gradient).norm() / gradient.norm() < error


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_strong_starts_in_half_precision_and_decides_by_margins_in_fp32(precision):
    model, kinds = linear(10), set()
    watched = Wrapped(model, lambda net, images: kinds.add(images.dtype) or net(images))
    data = labelled(model, 40)
    results = run({"m": watched}, data, "strong", eps=0.003, precision=precision, out="run")
    assert kinds == {torch.float32, HALVES[precision]}
    distances = exact_distances(model, *data, "linf")
    assert np.array_equal(by_image(results, "strong")[0.003], distances > 0.003)
    assert f"the PGD of the first 3 rounds of Strong ran in {precision}" in results.methods

    # Margins from rounded logits would often lie below the least that the ball holds.
    weight, logits = model[1].weight.detach(), model(data[0]).detach()
    files = list(Path("run/searches").rglob("*.json"))
    assert len(files) == (distances > 0.003).sum() > 5
    for file in files:
        row = int(file.stem.partition("-")[0])
        label = data[1][row]
        least = logits[row, label] - logits[row] - 0.003 * (weight - weight[label]).abs().sum(1)
        found = min(json.loads(file.read_text())["0.003"]["margins"].values())
        assert found >= least[torch.arange(10) != label].min() - 1e-6


def test_the_methods_name_only_the_searches_that_ran_in_half_precision():
    given = {"models": {"m": linear()}, "data": labelled(linear(), 8), "precision": "bf16"}
    methods = run(**given, studies="fgsm,pgd", eps=0.01).methods
    assert "On m, PGD ran in bf16 from L∞ 0 up. Every other search ran in fp32." in methods
    assert "bf16" not in run(**given, studies="fgsm", eps=0.01).methods


@pytest.mark.usefixtures("fast_halves")
def test_a_resumed_run_searches_as_it_began_and_a_flag_overrules_that(monkeypatch):
    given = {"models": {"m": linear()}, "data": labelled(linear()), "eps": 0.02, "out": "run"}
    run(**given, limit=20)
    assert entry()["search_precision"]["precision"] != "fp32"
    before = entry()["search_precision"]
    monkeypatch.setattr("brittle.runner.precision.run_trial", None)
    run(**given, limit=30)
    assert entry()["search_precision"] == before
    run(**given, precision="fp32")
    assert entry()["search_precision"]["precision"] == "fp32"
    assert entry()["precisions_used"] == ["fp16 from L∞ 0.02 up", "fp32"]


@pytest.mark.parametrize("study", ["pgd", "transfer", "universal"])
@pytest.mark.parametrize("fault", [torch.Tensor.detach, lambda logits: logits * torch.inf * 0])
def test_a_half_copy_that_fails_on_real_images_makes_no_image_robust(fault, study):
    def forward(net, images):
        failing = images.dtype == torch.float16 and images.max() < 0.9  # but not on the probe
        return fault(net(images)) if failing else net(images)

    given = {"data": labelled(linear()), "studies": study, "eps": 0.01}
    given |= {"models": {"m": Wrapped(linear(), forward)}, "settings": {"universal.batches": 5}}
    halved = run(**given, precision="fp16", out="run")
    assert entry()["search_precision"]["precision"] == "fp16"
    assert halved.records.correct.equals(run(**given).records.correct)
    assert not [note for note in halved.notes if not note.startswith("Only weak attacks")]


def test_a_half_copy_whose_weights_overflow_is_dropped():
    norm = torch.nn.BatchNorm1d(2).eval()
    norm.running_var[0], norm.weight.data[0] = 1e6, 1e3
    model = torch.nn.Sequential(linear(), norm)
    run({"m": model}, labelled(model), precision="fp16", out="run")
    assert entry()["precisions_used"] == ["fp32"]


def test_a_gpus_tf32_is_off_inside_a_run_under_both_of_torchs_names():
    def flags():
        return torch.backends.cudnn.allow_tf32, torch.backends.cudnn.conv.fp32_precision

    with true_fp32(torch.device("cuda")):
        assert flags() == (False, "ieee")
    assert flags() == (True, "tf32")


def test_a_model_that_cannot_be_halved_or_compiled_still_runs(monkeypatch):
    weight = linear()[1].weight.detach()
    model = Wrapped(torch.nn.Identity(), lambda _, images: (images.flatten(1) - 0.5) @ weight.T)

    def broken(*_):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=broken))
    data = labelled(model)
    results = run({"m": model}, data, eps=RADII, precision="fp16", compile=True, out="run")
    assert entry()["search_precision"] == {
        "precision": "fp32",
        "least_radius": {},
        "least_radius_backward": {},
        "compiled": False,
    }
    assert results.records.equals(run({"m": model}, data, eps=RADII).records)


def test_a_compiled_search_has_two_batch_sizes_and_the_same_records(monkeypatch):
    sizes = []

    def backend(graph, inputs):
        sizes.extend(len(i) for i in inputs if i.shape[1:] == (3, 8, 8))
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    given = {"models": {"m": convnet()}, "data": labelled(convnet()), "eps": RADII, "batch_size": 8}
    compiled = run(**given, compile=True, out="run")
    assert entry()["search_precision"]["compiled"]
    assert sorted(sizes) == [2, 8]
    pd.testing.assert_frame_equal(compiled.records, run(**given).records)


@pytest.mark.parametrize(
    "study",
    slow_but(
        [n for n, a in ATTACKS.items() if a.access is Access.GRADIENTS], "pgd", "fmn", "strong"
    ),
)
def test_looking_only_every_few_steps_changes_no_record(study, monkeypatch):
    norm, eps = {"sigma_zero": ("l0", [1, 2]), "patch": ("patch", [0.02, 0.1])}.get(
        study, ("l2", [0.03, 0.1])
    )
    given = {"settings": brief(study), "norm": norm, "eps": eps, "batch_size": 4}
    expected = run(convnet(), data := labelled(convnet(), 8), study, **given).records
    monkeypatch.setattr(Model, "sync_every", 3)
    monkeypatch.setattr("brittle.core.tensors.Tensor.is_cpu", False)
    pd.testing.assert_frame_equal(run(convnet(), data, study, **given).records, expected, rtol=0.01)


@pytest.mark.parametrize("study", ["pgd", "quick", "ddn", "fmn"])
def test_a_step_never_makes_the_host_wait(study, monkeypatch):
    seen, advance = set(), Pool._advance

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, _, args=(), kwargs=None):
            seen.add(function.__name__.partition(".")[0])
            return function(*args, **kwargs or {})

    def watched(pool, running):
        with Watch():
            return advance(pool, running)

    monkeypatch.setattr(Pool, "_advance", watched)
    monkeypatch.setattr("brittle.core.tensors.Tensor.is_cpu", False)
    run(convnet(), labelled(convnet(), 4), study, settings=brief("ddn") | brief("fmn"))
    assert "convolution_backward" in seen
    assert not seen & {"_local_scalar_dense", "nonzero", "masked_select", "is_nonzero"}


@pytest.mark.parametrize(
    "study", slow_but(["quick", "transfer", "universal", "frequency"], "quick", "universal")
)
def test_the_batch_halves_when_memory_runs_out(study):
    def cramped(most):
        def forward(net, images):
            if len(images) * (1 + images.requires_grad) > most:
                raise torch.OutOfMemoryError("out of memory")
            return net(images)

        return {"m": Wrapped(linear(), forward)}

    given = {"data": labelled(linear()), "studies": study, "settings": {"universal.batches": 3}}
    results = run(cramped(12), **given, batch_size=32, out="run")
    assert entry()["batch_size"] == 4
    pd.testing.assert_frame_equal(results.records, run(cramped(999), **given).records)
    with pytest.raises(BrittleError, match="even on one image"):
        run(cramped(0), **given)


def test_reading_ahead_decodes_each_image_once_and_in_the_background():
    images = labelled(linear(), 30)[0]
    source, reads = open_source(images), []

    class Reader(PixelReader):
        def one(self, item):
            reads.append((item.id, threading.current_thread()))
            return super().one(item)

    reader = Reader(source, ImageSpace((3, 8, 8), 1), survey(source, source.items).digests)
    ahead, wanted = ReadAhead(reader, source.items, 4), [0, 1, 3, 4, 6, 7, 9]
    assert torch.equal(torch.stack(ahead([source.items[i] for i in wanted])), images[wanted])
    ahead.close()
    assert len(reads) == len(dict(reads)) <= 10 + 4
    assert threading.current_thread() not in dict(reads).values()


@gpu
@pytest.mark.parametrize("compile_", [False, True])
@pytest.mark.parametrize("precision", ["auto", "fp16", "bf16"])
def test_a_gpu_finds_a_linear_models_exact_accuracy(precision, compile_, monkeypatch):
    monkeypatch.setattr("brittle.runner.precision.REPAYS", 0)
    data = labelled(linear(), 200)
    results = run(linear(), data, eps=RADII, device="cuda", precision=precision, compile=compile_)
    robust = exact_distances(linear(), *data, "linf")[:, None] > RADII
    assert np.array_equal(by_image(results, "pgd"), robust)


@gpu
@pytest.mark.parametrize("study", [*ATTACKS, "transfer", "universal", "corruptions", "frequency"])
def test_a_gpu_gives_the_verdicts_of_a_cpu(study):
    data, settings = labelled(convnet(), 50), brief(study) | {"universal.batches": 5}
    cpu, cuda = (run(convnet(), data, study, settings=settings, device=d) for d in ("cpu", "cuda"))
    assert (cpu.records.correct == cuda.records.correct).mean() >= 0.97


@pytest.mark.parametrize(
    "message",
    [
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes.",
    ],
)
def test_each_allocators_failure_halves_the_batch(message):
    def forward(net, images):
        if len(images) > 8:
            raise RuntimeError(message)
        return net(images)

    run({"m": Wrapped(linear(), forward)}, labelled(linear()), "fgsm", batch_size=32, out="run")
    assert entry()["batch_size"] == 8


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a torch that can't use a GPU")
def test_a_card_that_torch_cannot_use_gives_way_to_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.warns(UserWarning, match="can't use the GPU"):
        assert choose_device(None).type == "cpu"


@pytest.mark.parametrize(
    ("capabilities", "width", "halves"),
    [
        ({"amx_bf16": True, "amx_fp16": False}, 1000, ["bf16"]),
        ({"amx_bf16": True, "amx_fp16": True}, 1000, ["fp16", "bf16"]),
        ({"amx_bf16": True}, 100, []),
        ({"avx2": True, "f16c": True, "amx_bf16": False}, 1000, []),
    ],
)
def test_a_cpu_halves_a_large_model_if_it_has_the_instructions(
    capabilities, width, halves, monkeypatch
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities, raising=False)
    model = Model(torch.nn.Linear(width, width), torch.zeros(2, width), 1)
    assert [half for half in ("fp16", "bf16") if is_faster(model, half)] == halves


def test_batches_refill_across_shards_and_conditions(monkeypatch):
    monkeypatch.setattr("brittle.studies.context.SHARD", 5)
    monkeypatch.setattr("brittle.runner.preflight.models.SHARD", 5)
    monkeypatch.setattr("brittle.runner.preflight.models.TRIAL_IMAGES", 5)
    sizes = []
    model = Wrapped(linear(), lambda net, images: sizes.append(len(images)) or net(images))
    run(model, labelled(linear(), 16), eps=1e-6, batch_size=8, settings={"pgd.steps": 30})
    assert sizes.count(8) >= 2 * 30
    how = {"corruptions.names": "contrast", "corruptions.severities": "1,2,3,4"}
    run(model, labelled(linear(), 3), "corruptions", batch_size=12, settings=how)
    assert sizes[-1] == 12


def test_a_study_in_fp32_claims_no_precision_that_it_cannot_use(fast_halves):
    given = {"data": labelled(linear(), 8), "studies": "fgsm", "eps": 0.01, "compile": True}
    run({"m": linear()}, **given, precision="bf16", out="run")
    assert not entry()["precisions_used"]


def test_no_image_falls_far_behind(monkeypatch, few_rounds):
    monkeypatch.setattr("brittle.engine.run.MOST_BEHIND", 0)
    monkeypatch.setattr("brittle.studies.measurement.SAVE_EVERY", 1e9)  # one file, as they finish
    run(convnet(), labelled(convnet(), 200), "strong", eps=0.004, batch_size=8, out="run")
    order = pd.Index(pd.read_parquet("run/images.parquet").image)
    finished = pd.read_parquet(next(Path("run/records").glob("strong*"))).image
    assert (np.arange(200) - order.get_indexer(finished)).max() <= 4 * 8 + 16
