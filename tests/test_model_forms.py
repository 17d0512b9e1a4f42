"""Compiled and exported models, their outputs and their layouts, against the plain module."""

from collections import namedtuple
from pathlib import Path

import pytest
import torch
from timm.data.imagenet_info import ImageNetInfo
from torch import nn
from toys import Wrapped, colour_folders, colour_model, convnet, labelled, linear, pixels, run
from toys import run_unanalysed as records_of

from brittle import BrittleError
from brittle.config.models import ModelSpec, model_specs
from brittle.models import load_model

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:.*LeafSpec")
NET = convnet()
DATA = labelled(NET, 11)


def load(model, **options):
    return load_model("m", ModelSpec(model=model, **options))


def verdicts(model):
    records = records_of({"m": model}, DATA, "fgsm", eps=[0.002, 0.01]).records
    assert 0 < records.correct.mean() < 1
    return list(records.prediction)


def exported(**options):
    return torch.export.export(NET, (pixels(4),), **options)


def compiled_in_place():
    (network := convnet()).compile()
    return network


FORMS = {
    "compiled": lambda: torch.compile(NET),
    "compiled in place": compiled_in_place,
    "compiled in part": lambda: nn.Sequential(torch.compile(NET[:3]), nn.DataParallel(NET[3:])),
    "compiled and parallel": lambda: torch.compile(nn.DataParallel(NET)),
    "traced": lambda: torch.jit.trace(NET, pixels(2)),
    "frozen": lambda: torch.jit.freeze(torch.jit.script(NET)),
    "exported": exported,
    "exported for any batch": lambda: exported(dynamic_shapes=[{0: torch.export.Dim("batch")}]),
    "exported for 3 to 5 images": lambda: exported(
        dynamic_shapes=[{0: torch.export.Dim("batch", min=3, max=5)}]
    ),
    "an export's module": lambda: exported().module(),
    "an export inside a module": lambda: nn.Sequential(exported().module()),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gets_the_modules_verdicts(form):
    assert verdicts(FORMS[form]()) == verdicts(NET)


@pytest.mark.parametrize(
    ("save", "kind", "loader"),
    [
        (lambda: torch.jit.script(NET).save("net.pt2"), "TorchScript", "torch.jit.load"),
        (lambda: torch.export.save(exported(), "net.pt2"), "torch.export", "torch.export.load"),
    ],
)
def test_a_saved_program_runs_only_through_the_users_own_function(save, kind, loader):
    save()
    for options in ({"model": "net.pt2"}, {"model": NET, "weights": "net.pt2"}):
        with pytest.raises(BrittleError, match=f"is a {kind} file.*returns {loader}"):
            load(**options)
    Path("net.py").write_text(f"import torch\ndef build(): return {loader}('net.pt2')")
    assert verdicts("net.py:build") == verdicts(NET)


def returning(arrange):
    def forward(network, images):
        features = network[:-2](images)
        return arrange(features, network[-2:](features))

    return Wrapped(NET, forward)


Named = namedtuple("Named", "embedding scores")


@pytest.mark.parametrize(
    ("arrange", "position"),
    [
        (lambda f, z: (f, z), 1),
        (lambda f, z: [z, f], 0),
        (lambda f, z: (f, None, z, z.softmax(1)), 2),
        (lambda f, z: (z, z.softmax(1)), 0),
        (lambda f, z: (z, z.amax(1, keepdim=True)), 0),
        (Named, 1),
    ],
)
def test_the_logits_are_found_in_a_tuple(arrange, position):
    with torch.no_grad():
        assert torch.equal((model := load(returning(arrange)))(DATA[0]), NET(DATA[0]))
    assert f"item {position} is read as its logits" in model.checkpoint.notes[0]


def test_features_first_are_not_attacked_and_the_results_say_so():
    both = returning(lambda f, z: (f, z))
    assert verdicts(both) == verdicts(NET)
    notes = run(both, DATA[0], "clean").notes
    assert any("(72 values, 4 values), and item 1" in note for note in notes)


@pytest.mark.parametrize("box", [lambda net: net, lambda net: lambda images: net(images)])
@pytest.mark.parametrize(
    ("arrange", "options"),
    [
        (lambda f, z: (f.detach(), z), {"classes": list("abcd")}),
        (lambda f, z: (f.detach(), z), {"output": 1}),
        (lambda f, z: {"embedding": f, "scores": z}, {"output": "scores"}),
        (Named, {"output": "scores"}),
    ],
)
def test_options_say_which_output_is_the_logits(box, arrange, options):
    assert torch.equal(load(box(returning(arrange)), **options)(DATA[0]), NET(DATA[0]))


def test_an_onnx_file_with_features_first():
    both = returning(lambda f, z: (f, z)).eval()
    torch.onnx.export(both, (pixels(3),), "net.onnx", dynamo=False)
    assert torch.allclose(load("net.onnx", output=1)(DATA[0]), NET(DATA[0]), atol=1e-4)
    (unsure := load("net.onnx"))(DATA[0])
    assert "(72 values, 4 values), and item 0" in unsure.checkpoint.notes[0]


def test_outputs_that_cannot_be_told_apart_are_refused():
    with pytest.raises(BrittleError, match=r"features first.*'output'"):
        load(returning(lambda f, z: (f, f[:, :8] * 2, z)))(DATA[0])
    with pytest.raises(BrittleError, match=r"'output' is 2, but it returns 0: \(11, 72\), 1: "):
        load(returning(lambda f, z: (f, z)), output=2)(DATA[0])


@pytest.mark.parametrize("cut", [torch.no_grad(), lambda part: lambda x: part(x).detach()])
def test_a_backbone_that_cuts_the_gradient_has_the_figures_of_one_that_does_not(cut):
    model = Wrapped(NET, lambda net, images: net[-2:](cut(net[:-2].forward)(images)))
    cut_off, whole = (run(each, DATA, "fgsm", eps=0.01) for each in (model, NET))
    assert cut_off.records.correct.equals(whole.records.correct)
    assert not whole.records.correct.all()
    assert "detaches" in cut_off.methods and "detaches" not in whole.methods


@pytest.mark.parametrize(
    ("layout", "undo"),
    [
        ("NHWC", lambda x: x.permute(0, 3, 1, 2)),
        ("bgr", lambda x: x[:, [2, 1, 0]]),
        ("nhwc,bgr", lambda x: x[..., [2, 1, 0]].permute(0, 3, 1, 2)),
    ],
)
def test_a_layout_gives_the_plain_modules_verdicts(layout, undo):
    other = Wrapped(NET, lambda net, images: net(undo(images)))
    assert verdicts({"model": other, "layout": layout}) == verdicts(NET)
    usual = {"mean": [0.1, 0.2, 0.3], "std": [0.9, 0.8, 0.7]}  # red first in every layout
    model, plain = load(other, layout=layout, **usual), load(NET, **usual)
    assert torch.allclose(model(DATA[0]), plain(DATA[0]), atol=1e-4)
    assert model.fingerprint() != plain.fingerprint()


def test_an_onnx_file_that_is_channels_last_is_transposed_once():
    network = Wrapped(linear(), lambda net, images: net(images.permute(0, 3, 1, 2))).eval()
    torch.onnx.export(network, (pixels(3).permute(0, 2, 3, 1),), "net.onnx", dynamo=False)
    for layout in (None, "nhwc"):
        assert torch.allclose(
            load("net.onnx", layout=layout)(DATA[0]), linear()(DATA[0]), atol=1e-5
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "hwc"}, "'nchw', 'nhwc', 'rgb' or 'bgr'"),
        ({"layout": "rgb,bgr"}, "bgr or rgb, not both"),
        ({"weights_key": "ema"}, "no 'weights' file"),
        ({"prompts": ["a cat", "a dog"]}, "needs {} where"),
        ({"prompts": []}, "needs {} where"),
        ({"prompts": "a {}", "head": "probe.pth"}, "takes no 'head'"),
    ],
)
def test_options_that_make_no_sense_are_refused(options, message):
    with pytest.raises(BrittleError, match=message):
        model_specs({"m": {"model": NET, **options}}, {}, {})


IMAGENET = ImageNetInfo("imagenet-1k")


@pytest.mark.parametrize(
    ("classes", "first"),
    [
        (None, 1),
        (["background", *IMAGENET.label_descriptions()], 1),
        ([*IMAGENET.label_descriptions(), "other"], 0),
    ],
)
def test_synsets_pass_over_a_background_output(classes, first):
    chosen = [0, 134, 517]  # the last two are both called crane
    colour_folders(Path("val"), 3, [IMAGENET.label_names()[index] for index in chosen])
    spread = torch.eye(1001)[torch.tensor(chosen) + first]
    model = Wrapped(colour_model(), lambda net, images: net(images) @ spread)
    records = records_of(
        {"m": {"model": model, "classes": classes}}, "val", "clean", size=8
    ).records
    assert records.correct.all() and set(records.label) == {index + first for index in chosen}


def test_two_sets_of_logits_that_disagree_are_refused():
    both = returning(lambda f, z: (z, z.flip(1)))
    with pytest.raises(BrittleError, match=r"items 0 and 1 give different answers.*'output'"):
        load(both)(DATA[0])
    assert torch.equal(load(both, output=1)(DATA[0]), NET(DATA[0]).flip(1))


def test_an_exported_graph_follows_the_model_to_another_device():
    network = Wrapped(NET, lambda net, x: net(x) + torch.arange(4, device=x.device))
    program = torch.export.export(network, (pixels(4),))
    moved = load(program).to("meta")
    assert moved(DATA[0].to("meta")).is_meta
    assert torch.equal(program.module()(pixels(4)), network(pixels(4)))
