"""What a weights file or an ONNX file says of its classes and its input is used."""

import json

import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from test_readings import accuracy, blocks, folders, trained_on
from torchvision.transforms import functional

from brittle import BrittleError

pytestmark = pytest.mark.usefixtures("short_probe", "no_remedies")

NAMES = ["dog", "ant", "cat", "bee"]
NUMBERS = {name: number for number, name in enumerate(NAMES)}
MEAN, STD = torch.tensor([0.2, 0.7, 0.4]), torch.tensor([0.1, 0.6, 0.3])
IMAGES = blocks(20)
NORMALISED = functional.normalize(IMAGES, MEAN, STD)


def saved(net, layers=None, **entries):
    state = {f"net.{name}": value for name, value in net.state_dict().items()}
    torch.save({"state_dict": state | (layers or {}), **entries}, "w.pth")
    return {"model": net, "weights": "w.pth"}


@pytest.mark.parametrize(
    "entries",
    [
        {"class_to_idx": NUMBERS},
        {"meta": {"idx_to_class": dict(enumerate(NAMES))}},
        {"classes": NAMES, "labels": [3, 1, 2]},
    ],
)
def test_a_checkpoints_class_names(entries):
    net, labels = trained_on(IMAGES)
    assert accuracy(saved(net, **entries), (IMAGES, [NAMES[n] for n in labels])) == 1


def test_class_names_for_a_part_of_the_outputs_and_names_that_the_user_overrules():
    net, labels = trained_on(IMAGES)
    data = IMAGES[labels < 3], [NAMES[n] for n in labels[labels < 3]]
    assert accuracy(saved(net, classes=NAMES[:3]), data) == 1
    assert accuracy(saved(net, classes=NAMES[::-1]) | {"classes": NAMES}, data) == 1


@pytest.mark.parametrize(
    ("layers", "entries"),
    [
        ({"normalize.mean": MEAN, "normalize.std": STD, "criterion.weight": STD}, {}),
        ({"pixel_mean": 255 * MEAN.view(3, 1, 1), "pixel_std": 255 * STD.view(3, 1, 1)}, {}),
        ({f"{a}.new_{b}": x.clone() for a in "ab" for b, x in (("mean", MEAN), ("std", STD))}, {}),
        ({}, {"config": {"mean": MEAN.tolist(), "std": STD.tolist()}}),
    ],
)
def test_a_checkpoints_normaliser(layers, entries):
    net, labels = trained_on(NORMALISED)
    assert accuracy(saved(net, layers, **entries), (IMAGES, labels)) == 1


def test_a_statistic_of_the_training_is_no_normaliser():
    net, labels = trained_on(IMAGES)
    model = saved(net, accuracy={"mean": torch.tensor(0.9), "std": torch.tensor(0.01)})
    assert accuracy(model, (IMAGES, labels)) == 1


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ({"offset": MEAN}, "no place for: state_dict.offset"),
        ({"a.mean": MEAN, "a.std": STD, "b.mean": STD, "b.std": MEAN}, "normalisers that differ"),
    ],
)
def test_other_tensors_are_refused_until_the_normalisation_is_given(layers, cause):
    net, labels = trained_on(NORMALISED)
    with pytest.raises(BrittleError, match=f"{cause}.*'mean' and 'std'"):
        accuracy(model := saved(net, layers), (IMAGES, labels))
    assert accuracy(model | {"mean": MEAN, "std": STD}, (IMAGES, labels)) == 1


def exported(net, metadata):
    """The model as an ONNX file that leaves the image's size open, but works on 16 × 16 alone."""
    nodes = [
        helper.make_node("AveragePool", ["x"], ["a"], kernel_shape=[4, 4], strides=[4, 4]),
        helper.make_node("Flatten", ["a"], ["b"]),
        helper.make_node("Gemm", ["b", "weight", "bias"], ["y"], transB=1),
    ]
    graph = helper.make_graph(
        nodes,
        "net",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 3, "h", "w"])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n", 4])],
        [numpy_helper.from_array(x.numpy(), name) for name, x in net[-1].state_dict().items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    helper.set_model_props(model, metadata)
    onnx.save(model, "net.onnx")
    return "net.onnx"


def test_an_ultralytics_export_has_its_names_size_and_crop():
    photographs = blocks(40, (32, 48))
    pictures = (functional.resize(functional.to_pil_image(image), 16) for image in photographs)
    inputs = [functional.to_tensor(functional.center_crop(picture, 16)) for picture in pictures]
    net, labels = trained_on(torch.stack(inputs))
    metadata = {"author": "Ultralytics", "task": "classify", "imgsz": "[16, 16]", "date": "1 {"}
    file = exported(net, metadata | {"names": str(dict(enumerate(NAMES)))})
    data = folders(photographs[labels > 0], [NAMES[n] for n in labels[labels > 0]])
    assert accuracy(file, data) == 1


@pytest.mark.parametrize(
    ("inputs", "metadata"),
    [
        (NORMALISED, {"mean": json.dumps(MEAN.tolist()), "std": json.dumps(STD.tolist())}),
        (
            255 * IMAGES.flip(1),
            {"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": "NominalRange_0_255"},
        ),
    ],
)
def test_an_onnx_files_normalisation(inputs, metadata):
    net, labels = trained_on(inputs)
    file = exported(net, metadata | {"id2label": json.dumps(dict(enumerate(NAMES)))})
    assert accuracy(file, (IMAGES, [NAMES[n] for n in labels])) == 1
