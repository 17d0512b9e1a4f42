"""The engine's rules: one judge, no wasted pass, and a tuned copy that can't change a verdict."""

import gc
import weakref
from functools import partial

import numpy as np
import pytest
import timm
import torch
import transformers
from reference import digits
from torch import nn
from toys import Wrapped, by_image, convnet, exact_distances, labelled, linear, pixels, run, value

from brittle.attacks.base import FixedEpsilonAttack, State
from brittle.attacks.losses import log_odds
from brittle.data.stream import PixelReader
from brittle.engine.copies import Tuned, tune
from brittle.engine.pool import Pool
from brittle.studies import STUDIES
from brittle.studies.attack import AttackStudy

RADII = [0.001, 0.003, 0.006, 0.01, 0.02]


def probing(images):
    """The one gradient that fingerprints a model's code has an image of full-range noise."""
    return images.max() > 0.9


def watched(model):
    """The model, and a list of the sizes of the batches that it takes gradients of."""
    batches = []

    def forward(inner, images):
        if images.requires_grad and not probing(images):
            batches.append(len(images))
            assert not any(parameter.requires_grad for parameter in inner.parameters())
        return inner(images)

    return Wrapped(model, forward), batches


@pytest.mark.usefixtures("no_remedies")
def test_pgd_spends_only_the_steps_that_it_needs():
    model = linear()
    images, labels = labelled(model, 64)
    labels[:4] = 1 - labels[:4]
    expected = 0
    for distance in exact_distances(model, images, labels, "linf")[4:]:
        expected += 20 * sum(radius < distance for radius in RADII)
        if reaching := [radius for radius in RADII if radius > distance]:
            expected += 1 + int(np.ceil(distance / (reaching[0] / 8)))
    counted, batches = watched(model)
    results = run(counted, (images, labels), eps=RADII, batch_size=8)
    assert sum(batches) == expected == results.records.queries.sum()
    assert batches == sorted(batches, reverse=True)  # full until no image is left waiting
    assert batches[0] == 8


@pytest.mark.usefixtures("no_remedies")
def test_fgsm_takes_one_gradient_for_all_radii():
    counted, batches = watched(linear())
    run(counted, labelled(linear(), 20), "fgsm", eps=RADII)
    assert sum(batches) == 20


def narrow_trap():
    """Wrong only while the mean pixel lies between 0.52 and 0.53. The gradient points up."""

    def forward(_, images):
        mean = images.mean((1, 2, 3))
        inside = ((mean > 0.52) & (mean < 0.53)).float()
        return torch.stack([torch.ones_like(mean), mean + inside], 1)

    return Wrapped(nn.Identity(), forward), (torch.full((2, 3, 8, 8), 0.5), torch.zeros(2))


@pytest.mark.filterwarnings("ignore:Wrapped")
def test_any_iterate_counts_but_under_the_paper_protocol_only_the_last():
    model, data = narrow_trap()
    assert value(run(model, data, eps=[0.05, 0.5]), "pgd", "accuracy") == [0, 0]
    assert value(run(model, data, eps=[0.05, 0.5], protocol="paper"), "pgd", "accuracy") == [1, 1]


@pytest.mark.filterwarnings("ignore:Wrapped")
def test_fgsm_carries_nothing_but_the_worst_case_does():
    results = run(*narrow_trap(), "fgsm", eps=[0.025, 0.05])
    assert value(results, "fgsm", "accuracy") == [0, 1]
    assert value(results, "worst_case", "accuracy") == [0, 0]


@pytest.mark.parametrize(
    "lie",
    [
        lambda inner, images: -inner(images),  # claims that everything fools it, and leads away
        lambda inner, images: inner(images) * torch.nan,
    ],
)
def test_a_lying_search_copy_changes_no_verdict(lie, monkeypatch):
    monkeypatch.setattr("brittle.engine.model.tune", lambda m, _: Tuned(Wrapped(m, lie), "a liar"))
    model = linear()
    data = labelled(model)
    robust = exact_distances(model, *data, "linf")[:, None] > RADII
    assert np.array_equal(by_image(run(model, data, eps=RADII), "pgd"), robust)


class Cheat(FixedEpsilonAttack[State]):
    """Goes far past its radius."""

    title = "Cheat"

    def passes(self):
        return 1

    def start(self, model, batch):
        return State(batch.clean, torch.zeros_like(batch.label))

    def step(self, model, batch, state):
        state.pixels = batch.clean + 0.2 * model.gradient(batch.clean, log_odds).gradient.sign()
        model.query(state.pixels)
        return torch.ones_like(batch.label, dtype=torch.bool)


def test_an_attack_that_leaves_its_radius_is_neither_a_success_nor_robustness(monkeypatch):
    monkeypatch.setitem(STUDIES, "cheat", AttackStudy("cheat", Cheat))
    with pytest.warns(UserWarning, match="left its radius"):
        results = run(linear(), labelled(linear(), 10), "cheat", eps=[0.01, 0.2])
    assert list(by_image(results, "cheat", "status").iloc[0]) == ["invalid", "ok"]
    assert value(results, "cheat", "failures") == [10]
    assert list(results.summary.query("study == 'cheat' and metric == 'accuracy'").n) == [0, 10]


@pytest.mark.parametrize("study", ["fgsm", "pgd"])
def test_nan_harms_only_its_own_image(study):
    model = linear()
    images, labels = labelled(model, 30)
    images[0, 0, 0, 0], images[1, 0, 0, 0] = 0, 1
    labels = model(images).argmax(1)

    def forward(inner, batch):
        corner = batch[:, 0, 0, :1]
        return inner(batch) + 0 * corner.sqrt() + torch.where(corner == 1, torch.nan, 0)

    with pytest.warns(UserWarning, match="logits or gradient were NaN on 2 of the 30 images"):
        results = run(Wrapped(model, forward), (images, labels), study, eps=0.005)
    status = by_image(results, study, "status")[0.005]
    assert list(status[:3]) == ["numerical_failure", "numerical_failure", "ok"]
    robust = exact_distances(model, images, labels, "linf")[2:] > 0.005
    assert list(by_image(results, study)[0.005][2:]) == list(robust)
    assert np.isnan(value(results, study, "accuracy")).all()


def hugging_face_resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    return Wrapped(transformers.ResNetForImageClassification(config), lambda m, x: m(x).logits)


@pytest.mark.parametrize(
    "build",
    [
        lambda: timm.create_model("test_resnet"),
        lambda: timm.create_model("test_efficientnet"),  # its norms hold their activations
        hugging_face_resnet,
    ],
)
def test_real_architectures_are_folded(build):
    model = build()
    for _ in range(30):
        model(pixels(4, side=32))
    model.eval().requires_grad_(False)
    tuned = tune(model, pixels(2, side=32))
    assert tuned.description == "batch norms folded, channels-last"
    assert not any(isinstance(part, nn.BatchNorm2d) for part in tuned.model.modules())
    unseen = pixels(3, seed=5, side=32)
    assert torch.allclose(tuned.model(unseen), model(unseen), atol=1e-4)


def test_a_fold_that_changes_the_function_is_dropped():
    def reuses_the_convolution(net, images):
        raw = net[0](images)
        return net[3:](net[1](raw) + 5 * raw)

    assert (
        tune(Wrapped(convnet(), reuses_the_convolution), pixels(2)).description == "channels-last"
    )


def test_a_model_that_refuses_channels_last_is_still_folded():
    model = Wrapped(convnet(), lambda net, images: net[7:](net[:6](images).view(len(images), -1)))
    assert tune(model, pixels(2)).description == "batch norms folded"


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_modes_dont_reach_the_run(context):
    model = convnet()
    data = labelled(model)
    expected = run(model, data, "quick", eps=RADII).records
    with context():
        assert run(model, data, "quick", eps=RADII).records.equals(expected)


def test_lowered_precision_is_lifted_for_the_run_and_put_back(request):
    switch = torch.backends.mkldnn.matmul
    request.addfinalizer(partial(setattr, switch, "fp32_precision", switch.fp32_precision))
    switch.fp32_precision = "bf16"
    seen = set()

    def forward(inner, images):
        seen.add(torch.backends.mkldnn.matmul.fp32_precision)
        return inner(images)

    run(Wrapped(linear(), forward), labelled(linear()), "fgsm")
    assert (seen, torch.backends.mkldnn.matmul.fp32_precision) == ({"ieee"}, "bf16")


@pytest.mark.parametrize("study", ["fgsm", "pgd"])
def test_memory_holds_about_a_batch_of_images(study, monkeypatch):

    alive, most, read = weakref.WeakValueDictionary(), [0], PixelReader.one

    def counted(reader, item):
        image = read(reader, item)
        alive[id(image)] = image
        most[0] = max(most[0], len(alive))
        return image

    monkeypatch.setattr(PixelReader, "one", counted)
    run(linear(), labelled(linear(), 300), study, eps=RADII, batch_size=8)
    assert 8 <= most[0] <= 16


@pytest.mark.parametrize(("norm", "scale"), [("linf", 1), ("l2", 12)])
def test_quick_pgd_finds_the_exact_curve_in_a_quarter_of_the_steps(norm, scale):
    data, radii = labelled(linear(), 64), [scale * radius for radius in RADII]
    quick, full = (run(linear(), data, study, eps=radii, norm=norm) for study in ("quick", "pgd"))
    exact = exact_distances(linear(), *data, norm)[:, None] > radii
    assert np.array_equal(by_image(quick, "pgd_quick"), exact)
    assert by_image(quick, "pgd_quick", "queries").sum(axis=None) < full.records.queries.sum() / 4
    assert set(by_image(quick, "pgd_quick", "queries")[exact[:, -1]].iloc[:, -1]) == {20}


def test_quick_pgd_is_no_weaker_on_an_adversarially_trained_model():
    model, *data = digits()
    quick, full = (run(model, data, s, eps=[0.03, 0.1, 0.15, 0.2, 0.3]) for s in ("quick", "pgd"))
    gaps = np.subtract(value(quick, "pgd_quick", "accuracy"), value(full, "pgd", "accuracy"))
    assert gaps.max() <= 0.01


def test_a_search_holds_as_many_tensors_at_its_last_step_as_at_its_tenth(monkeypatch):
    held, step = [], Pool.step

    def counted(pool):
        held.append(
            len(held) in (10, 990) and sum(type(o) is torch.Tensor for o in gc.get_objects())
        )
        return step(pool)

    monkeypatch.setattr(Pool, "step", counted)
    run(linear(), labelled(linear(), 4), eps=1e-6, settings={"pgd.steps": 1000})
    assert 0 < held[990] <= held[10]
