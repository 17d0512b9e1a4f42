"""The model that is judged is the user's, however it is put together, and it is left as it was."""

import copy
import json
import random
import threading
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.utils.checkpoint import checkpoint
from toys import Wrapped, by_image, convnet, exact_distances, labelled, linear, seeded
from toys import run_unanalysed as run

import brittle
from brittle import BrittleError
from brittle.config.models import ModelSpec
from brittle.engine.copies import tune
from brittle.models import load_model
from brittle.models.copying import faithful_copy
from brittle.runner.cache import ModelCache
from brittle.runner.memory import trial_on

pytestmark = pytest.mark.filterwarnings("ignore")
EPS = 0.005
IMAGES, LABELS = DATA = labelled(linear(), 16)
ROBUST = list(exact_distances(linear(), *DATA, "linf") > EPS)
ELSEWHERE = ModuleType("elsewhere")  # no walk through a model finds what is kept here


def layers():
    """`linear()` in evaluation mode, and something else in training mode, as it is here."""
    return nn.Sequential(nn.BatchNorm2d(3, eps=1e-12), nn.Dropout(), linear())


def judged(model, alone=False, **options):
    """The model as a run holds it. It borrows a lent one for each pass."""
    with ModelCache({"m": ModelSpec(model=model, **options)}) as cache:
        cache.trial = trial_on(IMAGES[0], torch.device("cpu"), 1 if alone else None)
        return cache.get("m")


class Holder(nn.Module):
    def __init__(self, call, **attributes):
        super().__init__()
        self.call = call
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, images):
        return self.call(self, images)


def with_lambda(net):
    model = Holder(lambda self, x: self.classify(x), net=net)
    model.classify = lambda x: model.net(x)
    return model


def with_replaced_forward(net):
    original = (model := nn.Sequential(net)).forward
    model.forward = lambda x: original(2 * x - x)
    return model


def with_hook(net):
    model = Holder(lambda self, x: 0 * self.net(x) + self.seen["logits"], net=net, seen={})
    net.register_forward_hook(lambda _, __, output: model.seen.update(logits=output))
    model.seen["logits"] = torch.tensor([[1.0, 0]])
    return model


def with_kept_output(net):
    def call(self, x):
        self.last = {"all": [(self.net(x),)]}
        return self.last["all"][0][0]

    return Holder(call, net=net, last={"all": [(net[2](IMAGES),)]})


def with_shared_tensor(net):
    def call(self, x):
        self.gain.zero_()
        return self.net(x) * self.gain.clone()

    def hook(*_):
        gain.fill_(1)

    net.register_forward_hook(hook)
    return Holder(call, net=net, gain=(gain := torch.zeros(())))


def through_another_module(net):
    ELSEWHERE.net = net
    return Holder(lambda _, x: ELSEWHERE.net(x))


class Forgetful(Holder):
    def __getstate__(self):
        return vars(self) | {"sign": -1}


def with_marked_weight(net):
    """deepcopy drops a parameter's attributes."""
    model = Holder(lambda self, x: self.net(x) * getattr(self.net[0].weight, "gain", -1), net=net)
    net[0].weight.gain = 1
    return model


def negated(net):
    return Holder(lambda self, x: -self.net(x), net=net)


def with_hook_on(wrap):
    def build(net):
        model = wrap(negated(net))
        model.register_forward_hook(lambda _, __, output: -output)
        return model

    return build


class Negating(nn.DataParallel):
    def forward(self, images):
        return -super().forward(images)


KINDS = {
    "an attribute of a weight": with_marked_weight,
    "a hook on DataParallel": with_hook_on(nn.DataParallel),
    "a hook on a compiled module": with_hook_on(lambda net: torch.compile(net, backend="eager")),
    "a subclass of DataParallel": lambda net: Negating(negated(net)),
    "a lambda": with_lambda,
    "a replaced forward": with_replaced_forward,
    "a hook": with_hook,
    "a tensor that a hook shares": with_shared_tensor,
    "a kept output": with_kept_output,
    "a plain list": lambda net: Holder(lambda self, x: self.nets[0](x), nets=[net]),
    "a closure": lambda net: Holder(lambda _, x: net(x)),
    "another module's global": through_another_module,
    "a lock": lambda net: Holder(lambda self, x: self.net(x), net=net, lock=threading.Lock()),
    "a wrong copy": lambda net: Forgetful(lambda s, x: s.sign * s.net(x), net=net, sign=1),
    "doubles": lambda net: Holder(lambda self, x: self.net(x.double()), net=net.double()),
    "checkpoints": lambda net: Wrapped(net, lambda f, x: checkpoint(f, x, use_reentrant=True)),
    "a sigmoid": lambda net: Wrapped(net, lambda f, x: f(x).diff(dim=1).sigmoid()),
    "a map of 1 × 1": lambda net: Wrapped(net, lambda f, x: f(x)[..., None, None]),
}


def state(net):
    modules = [(m.training, [*m._forward_hooks], [*m._forward_pre_hooks]) for m in net.modules()]
    tensors = [*net.parameters(), *net.buffers()]
    values = [(id(t), t.dtype, t.tolist(), t.requires_grad, t.grad) for t in tensors]
    generators = torch.get_rng_state().tolist(), str(np.random.get_state()), random.getstate()
    return modules, values, generators


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_gets_its_exact_accuracy_and_is_left_as_it_was(kind):
    model = KINDS[kind](net := layers())
    before = state(net)
    assert list(by_image(run(model, DATA, "fgsm", eps=EPS), "fgsm")[EPS]) == ROBUST
    assert state(net) == before
    assert (~brittle.attack(model, *DATA, EPS, method="fgsm").success).tolist() == ROBUST
    assert state(net) == before


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_a_lent_model_is_handed_back_when_a_run_is_cut_short(error):
    def call(self, images):
        if images.requires_grad and len(images) > 2:
            raise error
        return self.net(images)

    model = Holder(call, net=layers(), lock=threading.Lock())
    before = state(model)
    with pytest.raises(BrittleError if error is ValueError else error):
        run(model, DATA, "fgsm", eps=EPS)
    assert state(model) == before


def test_the_run_says_which_model_was_judged():
    run({kind: KINDS[kind](layers()) for kind in ("a hook", "a lock")}, DATA, "clean", out="run")
    models = json.loads(Path("run/run.json").read_text())["models"]
    copied, lent = (
        next(check for check in model["checks"] if "copy" in check["question"])
        for model in models.values()
    )
    assert copied["passed"] and not lent["passed"] and "itself" in lent["remedy"]
    assert not lent["of_gradient"]


def test_weights_go_into_a_copy_and_never_into_the_callers_layers():
    torch.save(with_lambda(linear(seed=1)).state_dict(), "w.pth")
    model = with_lambda(linear())
    assert judged(model, weights="w.pth")(IMAGES).equal(linear(seed=1)(IMAGES))
    assert model(IMAGES).equal(linear()(IMAGES))
    for kind in ("a lock", "a wrong copy"):
        with pytest.raises(BrittleError, match="no faithful copy"):
            judged(KINDS[kind](linear()), weights="w.pth")


def test_a_half_model_with_a_plain_tensor_keeps_its_dtype():
    texts = torch.eye(2).half()
    model = Holder(lambda s, x: s.net(x.half()) @ s.texts, net=linear().half(), texts=texts)
    assert judged(model)(IMAGES).equal(model(IMAGES).float())
    Path("net.py").write_text(
        "import torch, toys\n"
        "def build(): return toys.Wrapped(toys.linear().half(), lambda f, x: f(x.half()))"
    )
    assert judged("net.py:build")(IMAGES).equal(model(IMAGES).float())


def test_a_callable_runs_its_layers_frozen():
    net = layers()
    before = state(net)
    box = judged(lambda images: net(images).numpy())
    assert torch.allclose(box(IMAGES), linear()(IMAGES), atol=1e-6) and state(net) == before


def test_a_tuned_copy_of_a_hooked_model_follows_its_own_input():
    model = judged(with_hook(convnet()))
    tuned = tune(model, IMAGES[:2])
    assert "folded" in tuned.description
    assert torch.allclose(tuned.model(IMAGES), convnet()(IMAGES), atol=1e-4)


@pytest.mark.parametrize("kind", ["a lock", "a closure"])
def test_an_attack_that_wrecks_its_model_harms_nothing(kind):
    def wreck(model, images, labels, eps):
        for weight in model.train().half().parameters():
            weight.data.zero_()
        return images

    model = KINDS[kind](net := layers())
    before = state(net)
    records = run(model, DATA, "wreck", attacks={"wreck": wreck}, eps=EPS).records
    assert records.correct.all() and state(net) == before


def test_a_worker_refuses_a_copy_that_answers_otherwise():
    with pytest.raises(BrittleError, match="worker's copy"):
        run(KINDS["a wrong copy"](layers()), DATA, "fgsm", eps=EPS, workers=1)


@pytest.mark.parametrize(
    "noise",
    [
        lambda _, x: torch.randn_like(x),
        lambda _, x: torch.poisson(9 * x),
        lambda self, x: torch.randn(x.shape, generator=self.dice),
        lambda self, x: self.numpys.random(),
        lambda _, x: random.random(),
    ],
)
def test_a_random_model_is_copied_and_is_not_taken_to_depend_on_its_batch(noise):
    dice = {"dice": torch.Generator().manual_seed(1), "numpys": np.random.default_rng(1)}
    model = Holder(lambda self, x: self.net(x + noise(self, x)), net=linear(), **dice)
    loaded = judged(model)
    assert loaded.form == "widened" and not loaded.one_at_a_time
    assert not loaded(IMAGES).equal(loaded(IMAGES))
    assert model.numpys.random() == np.random.default_rng(1).random()


def test_a_model_that_no_seed_fixes_is_judged_itself():
    model = Wrapped(linear(), lambda f, x: f(x + np.random.default_rng().random()))
    assert faithful_copy(model, IMAGES) is None
    assert (judged(model).form, judged(model).one_at_a_time) == ("lent", False)


def test_quantisation_observers_stop_learning():
    model = nn.Sequential(quantization.QuantStub(), *linear(), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    model = quantization.prepare_qat(model)
    model(IMAGES / 2)
    expected, before = copy.deepcopy(model).apply(quantization.disable_observer), state(model)
    assert judged(model)(IMAGES).equal(expected(IMAGES))
    _, success = brittle.attack(model, IMAGES, expected(IMAGES).argmax(1), 0)
    assert not success.any() and state(model) == before


def learns_in_place(self, x):
    logits = self.net(x - self.level)
    self.level.lerp_(x.detach().mean(), 0.5)
    return logits


def learns_a_float(self, x):
    logits, self.offset = self.net(x - self.offset), x.mean().item()
    return logits


def learns_by_counting(self, x):
    self.seen += 1
    self.level += self.seen - 1
    return self.net(x - self.level)


def shrinks_its_weights(self, x):
    logits = self.net(x)
    self.net[1].weight.data.mul_(0.5)
    return logits


@pytest.mark.parametrize(
    "call", [learns_in_place, learns_a_float, learns_by_counting, shrinks_its_weights]
)
def test_what_a_pass_changes_is_undone(call):
    model = Holder(call, net=linear(), offset=0.0, seen=0)
    model.register_buffer("level", torch.zeros(()))
    before, loaded = state(model), judged(model)
    assert all(loaded(IMAGES).equal(linear()(IMAGES)) for _ in range(3))
    assert (~brittle.attack(model, *DATA, EPS, method="pgd").success).tolist() == ROBUST
    assert state(model) == before and model.offset == 0


def test_an_observer_that_the_first_images_do_not_move_is_undone_too():
    def call(self, x):
        logits = self.net(x * self.peak)
        self.peak.copy_(self.peak.maximum(x.max()))
        return logits

    model = Holder(call, net=linear(), peak=torch.ones(()))
    (loaded := judged(model))(IMAGES + 1)
    assert loaded(IMAGES).equal(linear()(IMAGES))


def test_a_cache_is_filled_once_and_stays_whole():
    fills = []

    def call(self, x):
        if self.width != x.shape[3]:
            self.width, self.table = x.shape[3], torch.ones(x.shape[3])
            fills.append(1)
        return self.net(x * self.table)

    model = Holder(call, net=linear(), width=0, table=None)
    brittle.attack(model, *DATA, EPS, method="pgd", steps=20, stop_early=False)
    assert len(fills) < 4 and model(IMAGES).equal(linear()(IMAGES))


@pytest.mark.parametrize(
    "model",
    [
        nn.Sequential(nn.BatchNorm2d(3, track_running_stats=False), linear()),
        Wrapped(linear(), lambda f, x: f(x) - 0.3 * f(x).mean(0)),
        Wrapped(linear(), lambda f, x: f(x).cumsum(0)),
        Wrapped(linear(), lambda f, x: f(x - x.mean() + 0.01 * torch.randn_like(x))),
    ],
)
def test_batch_statistics_are_refused(model):
    with pytest.raises(BrittleError, match=r"other images of its batch.*batch size to 1"):
        run(model, DATA, "clean")
    with pytest.raises(BrittleError, match="other images of its batch"):
        brittle.attack(model, *DATA, EPS)
    assert judged(model, alone=True).one_at_a_time


def by_hand(net, x):
    scale = x.abs().max() / 255
    return net((x / scale).round() * scale)


@pytest.mark.parametrize(
    "build",
    [
        lambda: quantization.quantize_dynamic(linear(10), {nn.Linear}),
        lambda: Wrapped(linear(10), by_hand),
    ],
)
def test_dynamic_quantisation_gets_each_image_alone(build):
    model, images = build(), IMAGES * torch.linspace(0.3, 1, 16).view(-1, 1, 1, 1)
    alone = torch.cat([model(image) for image in images.split(1)])
    assert judged(model)(images).equal(alone) and not model(images).equal(alone)


def test_a_logit_that_is_near_a_half_is_not_taken_for_a_sigmoid():
    model = Wrapped(linear(1), lambda f, x: 0.5 + 0.1 * f(x))
    assert judged(model)(IMAGES)[:, 1:].equal(model(IMAGES))


@pytest.mark.parametrize(
    "hold",
    [
        KINDS["a plain list"],
        KINDS["a closure"],
        lambda net: lambda x: net(x),
        lambda net: Holder(None, weights=[*net.parameters()]),
        lambda net: quantization.quantize_dynamic(net, {nn.Linear}),
    ],
)
def test_a_fingerprint_sees_every_weight(hold):
    first, again, other = (
        load_model("m", ModelSpec(model=hold(linear(seed=seed)))).fingerprint()
        for seed in (0, 0, 1)
    )
    assert first == again != other


def test_recurrent_layers_run_without_cudnn():
    enabled = []

    class Watched(nn.GRU):
        def forward(self, rows):
            enabled.append(torch.backends.cudnn.enabled)
            return super().forward(rows)

    layer = seeded(lambda: Watched(64, 2, batch_first=True))
    model = Wrapped(layer, lambda f, x: f(x.flatten(2))[0][:, -1])
    before = state(model)
    judged(model)(IMAGES)
    brittle.attack(model, *DATA, EPS, method="fgsm")
    assert enabled and not any(enabled)
    assert torch.backends.cudnn.enabled and state(model) == before
