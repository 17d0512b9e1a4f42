"""Checkpoints as training scripts save them, each checked against the network that was saved."""

import copy
import enum
import os
import re
from argparse import Namespace
from collections import OrderedDict, defaultdict
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from timm.utils import ModelEmaV3
from torch import nn
from torch.optim.swa_utils import AveragedModel
from toys import convnet, labelled, pixels, run, seeded

from brittle import BrittleError
from brittle.config.models import ModelSpec
from brittle.models import load_model

IMAGES = pixels(2, side=32)


def resnet(seed=1, **options):
    network = seeded(lambda: timm.create_model("test_resnet", num_classes=4, **options), seed)
    for part in network.modules():  # timm starts some at zero, which would hide whole blocks
        if isinstance(part, nn.BatchNorm2d):
            part.weight.data.fill_(1 + seed / 10)
            part.running_mean.fill_(seed / 100)
    return network.eval()


RAW, AVERAGED = resnet(1), resnet(2)


def under(prefix, network=RAW):
    return {prefix + name: value for name, value in network.state_dict().items()}


def load(content, architecture="test_resnet", **options):
    if content is not None:
        torch.save(content, "w.pth")
    options = {"architecture": architecture, "weights": "w.pth", "mean": 0, "std": 1} | options
    return load_model("m", ModelSpec(**options))


def is_network(model, network, images=IMAGES):
    return torch.equal(model(images), network(images))


class Hyperparameters(dict):
    pass


class Stage(enum.Enum):
    FIT = 1


def with_optimiser():
    network = copy.deepcopy(RAW)
    optimiser = torch.optim.Adam(network.parameters(), lr=0)
    network(IMAGES).sum().backward()
    optimiser.step()
    return optimiser.state_dict()


def cyclic():
    content = {"net": under("")}
    content["parent"] = [content]
    return content


WRAPPINGS = {
    "unheard-of keys": lambda: {"run": {"best": [{"netz": under("a.b.")}]}},
    "a tuple": lambda: (3, under(""), with_optimiser()),
    "flat beside an optimiser": lambda: under("") | {"epoch": 3, "optimiser": with_optimiser()},
    "a dict for each part": lambda: {n: part.state_dict() for n, part in RAW.named_children()},
    "inner wrappers": lambda: {
        name.replace("layer1.", "layer1.module.").replace("fc.", "fc._orig_mod."): value
        for name, value in under("_orig_mod.").items()
    },
    "no batch counts": lambda: {n: v for n, v in under("").items() if "tracked" not in n},
    "twice": lambda: {"model": under("module.model.") | under("module.attacker.model.")},
    "a smaller student": lambda: {"model": convnet().state_dict(), "teacher": under("")},
    "other objects": lambda: {
        "weights": under(""),
        "best": np.float64(0.9),
        "history": defaultdict(list, loss=[np.ones(3)]),
        "counts": defaultdict(int, seen=3),
        "arguments": Namespace(out=Path("runs"), stage=Stage.FIT),
        "hyper_parameters": Hyperparameters(lr=0.1),
        "random": np.random.get_state(),
    },
    "the module itself": lambda: {"model": RAW},
    "a cycle": cyclic,
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_the_tensors_are_found_wherever_they_are(wrapping):
    model = load(WRAPPINGS[wrapping]())
    assert is_network(model, RAW)
    assert model.checkpoint.notes == []
    assert model.fingerprint() == load(RAW.state_dict()).fingerprint()


def test_the_format_from_before_zip_archives():
    torch.save(WRAPPINGS["other objects"](), "w.pth", _use_new_zipfile_serialization=False)
    assert is_network(load(None), RAW)


@pytest.mark.parametrize("prefix", ["", "model."])
def test_tensors_beside_the_network_are_named(prefix):
    beside = {"criterion.weight": torch.ones(4), "normalise.mean": torch.full((3, 1, 1), 0.25)}
    model = load({"state_dict": under(prefix) | beside})
    assert is_network(model, RAW)
    (note,) = model.checkpoint.notes
    assert "normalise.mean" in note and "criterion" not in note
    with pytest.raises(BrittleError, match=r"no place for: state_dict\.normalise\.mean\."):
        load(None, mean=None, std=None)


BOTH = {
    "state_dict_ema": lambda: {"state_dict_ema": under("", AVERAGED), "state_dict": under("")},
    "model_ema": lambda: {"model": under(""), "model_ema": ModelEmaV3(AVERAGED).state_dict()},
    "swa": lambda: {"net": under(""), "swa": AveragedModel(AVERAGED).state_dict()},
    "state_dict.ema": lambda: {"state_dict": under("ema.", AVERAGED) | under("model.")},
    "shadow": lambda: under("shadow.", AVERAGED) | under(""),
    "pickled": lambda: {"model": under(""), "pickled": ModelEmaV3(AVERAGED)},
}


@pytest.mark.parametrize("key", BOTH)
def test_two_sets_of_weights_are_refused_until_an_option_picks_one(key):
    with pytest.raises(BrittleError, match=f"several sets.*'{key}.*'weights_key'") as refusal:
        load(BOTH[key]())
    first = re.search(r"Give one of '(.*?)'", str(refusal.value))[1]
    raw, averaged = load(None, weights_key=first), load(None, weights_key=key)
    assert is_network(raw, RAW) and is_network(averaged, AVERAGED)
    assert f"not those under '{key}" in raw.checkpoint.notes[0]
    assert f"Those under '{key}" in averaged.checkpoint.notes[0]
    with pytest.raises(BrittleError, match=f"'weights_key' 'ame'.*'{key}"):
        load(None, weights_key="ame")


@pytest.mark.parametrize("kind", [dict, lambda named: [value for _, value in named]])
def test_averaged_parameters_take_the_raw_buffers(kind):
    content = {
        "model": under(""),
        "ema": {"decay": 0.9, "shadow": kind(AVERAGED.named_parameters())},
    }
    expected = copy.deepcopy(RAW)
    nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(AVERAGED.parameters()), expected.parameters()
    )
    assert "'ema.shadow'" in load(content, weights_key="model").checkpoint.notes[0]
    assert torch.allclose(load(None, weights_key="ema")(IMAGES), expected(IMAGES), atol=1e-6)


def test_the_choice_reaches_the_results_and_guards_the_folder():
    save_file(under("ema.", convnet(seed=1)) | under("model.", convnet()), "w.safetensors")
    options, data = {"model": convnet(seed=2), "weights": "w.safetensors"}, labelled(convnet())
    results = run({"m": options | {"weights_key": "model"}}, data, "clean", out="run")
    assert results.records.correct.all()
    assert any("'model' are used, not those under 'ema'" in note for note in results.notes)
    with pytest.raises(BrittleError, match="other weights"):
        run({"m": options | {"weights_key": "ema"}}, data, "clean", out="run")


@pytest.mark.parametrize(
    ("content", "quoted"),
    [
        (
            lambda: under("", resnet(layers=[1, 2, 1, 1])),
            r"layer2\.1\.conv1\.weight.* have no place",
        ),
        (lambda: under("") | {"fc2.weight": torch.ones(4, 4)}, r"fc2\.weight have no place"),
        (lambda: under("") | nn.ModuleDict({"bn": nn.BatchNorm1d(4)}).state_dict(), r"bn\.bias"),
        (lambda: {"net": dict(list(under("").items())[:-1])}, r"Under 'net', fc\.bias are missing"),
        (lambda: under("") | {"bn1.bias": torch.ones(7)}, r"shapes differ.*bn1\.bias"),
        (lambda: {"net": convnet().state_dict()}, r"keys are net\.0\.weight.*keys are conv1\."),
        (lambda: {n: v.numpy() for n, v in under("").items()}, r"no tensors.*numpy"),
    ],
)
def test_a_misfit_is_refused_with_its_keys(content, quoted):
    with pytest.raises(BrittleError, match=quoted):
        load(content())


class Payload:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("zipped", [True, False])
def test_no_pickled_object_runs(zipped):
    def save(payload):
        content = {"model": under(""), "extra": payload}
        torch.save(content, "w.pth", _use_new_zipfile_serialization=zipped)

    before = torch.serialization.get_safe_globals()
    save(Payload(exec, ("open('ran', 'w').close()",)))
    assert is_network(load(None), RAW)
    for call in ((os.mkdir, ("ran",)), (Path.touch, (Path("ran"),))):  # torch itself refuses these
        save(Payload(*call))
        with pytest.raises(BrittleError, match="are never run"):
            load(None)
    assert not Path("ran").exists()
    assert set(torch.serialization.get_safe_globals()) == set(before)


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_file_that_is_cut_off_is_named(kept):
    torch.save(under(""), "w.pth")
    Path("w.pth").write_bytes((whole := Path("w.pth").read_bytes())[: int(kept * len(whole))])
    with pytest.raises(BrittleError, match=r"w\.pth is cut off"):
        load(None)


def test_a_small_file_that_unfolds_without_end_is_refused(monkeypatch):
    monkeypatch.setattr("brittle.models.weights_file.MOST_ENTRIES", 1000)
    content = []
    for _ in range(60):
        content = [content, content]
    with pytest.raises(BrittleError, match="more than 1,000 entries"):
        load(content)


def test_a_one_channel_timm_network():
    network, grey = resnet(in_chans=1), IMAGES[:, :1]
    assert is_network(load(network.state_dict(), channels=1), network, grey)
    usual = load(None, mean=None, std=None)
    assert usual.checkpoint.channels == len(usual.checkpoint.mean) == 1
    assert usual(IMAGES).shape == (2, 4)


def test_a_torchvision_network_whose_first_layer_was_replaced():
    network = torchvision.models.shufflenet_v2_x0_5(num_classes=4).eval()
    network.conv1[0] = nn.Conv2d(1, 24, 3, 2, 1, bias=False)
    model = load(network.state_dict(), "torchvision/shufflenet_v2_x0_5")
    assert is_network(model, network, IMAGES[:, :1])


def test_mnasnet_which_asks_for_the_state_dicts_version():
    network = torchvision.models.mnasnet0_5(num_classes=4).eval()
    assert is_network(load(dict(network.state_dict()), "torchvision/mnasnet0_5"), network)


def test_names_that_a_network_upgrades_itself():
    vit = torchvision.models.VisionTransformer(32, 16, 1, 2, 8, 8, num_classes=4).eval()
    nn.init.normal_(vit.heads.head.weight)
    older = {
        name.replace("mlp.0.", "mlp.linear_1.").replace("mlp.3.", "mlp.linear_2."): value
        for name, value in vit.state_dict().items()
    }
    fresh = torchvision.models.VisionTransformer(32, 16, 1, 2, 8, 8, num_classes=4)
    assert is_network(load(older, None, model=fresh), vit.requires_grad_(False))


@pytest.mark.parametrize("saved_with_heads", [False, True])
def test_auxiliary_heads_may_be_missing_or_keep_their_old_classes(saved_with_heads):
    def googlenet(classes, heads):
        return torchvision.models.googlenet(
            num_classes=classes, aux_logits=heads, init_weights=False
        )

    network = googlenet(7, saved_with_heads).eval()
    network.fc = nn.Linear(1024, 4)
    for heads in (False, True):
        assert is_network(load(network.state_dict(), None, model=googlenet(4, heads)), network)


def test_a_missing_auxiliary_head_that_is_used_gives_no_result():
    network = nn.Sequential(OrderedDict(body=convnet(), aux=nn.Linear(4, 4)))
    torch.save(under("body.", convnet()), "w.pth")
    with pytest.raises(BrittleError, match="NaN logits"):
        run({"m": {"model": network, "weights": "w.pth"}}, labelled(network), "clean")


@pytest.mark.parametrize("given", [None, True, False])
def test_googlenet_transforms_its_input_as_its_pretrained_weights_do(given):
    def build():
        options = {"aux_logits": False, "init_weights": False, "num_classes": 4}
        return torchvision.models.googlenet(transform_input=given is not False, **options)

    network = seeded(build).eval()
    network.conv1.bn.weight.data *= 1e6  # or its answer would hardly depend on its input
    model = load(network.state_dict(), "torchvision/googlenet", transform_input=given)
    assert is_network(model, network)
    assert ("transform_input" in " ".join(model.checkpoint.notes)) == (given is None)
    network.transform_input = not network.transform_input
    assert not is_network(model, network)


def test_transform_input_is_refused_for_another_network():
    with pytest.raises(BrittleError, match="Inception and GoogLeNet"):
        load(RAW.state_dict(), transform_input=True)


def test_a_half_precision_copy_of_the_weights_is_no_second_set():
    halves = {name: v.half() if v.is_floating_point() else v for name, v in under("").items()}
    assert is_network(load({"model": under(""), "export": halves}), RAW)


def vit(**arguments):
    network = seeded(lambda: timm.create_model("test_vit", num_classes=4, img_size=32, **arguments))
    return network.eval().requires_grad_(False)


@pytest.mark.parametrize(
    "variant", [{"global_pool": "avg"}, {"qkv_bias": False}, {"init_values": 0.3}]
)
def test_a_variant_of_a_vit_is_read_off_its_keys(variant):
    network = vit(**variant)
    assert is_network(load(network.state_dict(), "test_vit", size=32), network)


def test_arguments_reach_timm_and_the_fingerprint():
    arguments = {"global_pool": "max", "depth": 2}
    network = vit(**arguments)
    with pytest.raises(BrittleError, match="'arguments'"):
        load(network.state_dict(), "test_vit", size=32)
    given, guessed = (
        load(None, "test_vit", size=32, arguments=a) for a in (arguments, {"depth": 2})
    )
    assert is_network(given, network) and not is_network(guessed, network)
    assert given.fingerprint() != guessed.fingerprint()
