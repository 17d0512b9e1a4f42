"""Confidence and calibration, and an export against its original."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from toys import Wrapped, convnet, labelled, linear, slow_but, value
from toys import run_unreported as run

from brittle import BrittleError
from brittle.analysis.calibration import calibration

SHARP = Wrapped(linear(3), lambda net, x: 40 * net(x))
IMAGES, LABELS = labelled(SHARP, 150)
LABELS[::5] = (LABELS[::5] + 1) % 3


def by_definition(confidence, right):
    edges, total = np.linspace(0, 1, 16), 0
    for low, high in pairwise(edges):
        if (inside := (confidence > low) & (confidence <= high)).any():
            total += inside.mean() * abs(right[inside].mean() - confidence[inside].mean())
    return total


def test_the_calibration_error_and_confident_errors_are_those_of_the_softmax():
    given = {"shifts": {"s": (IMAGES[:70], LABELS[:70])}, "transforms": {"t": lambda x: x.flip(2)}}
    summary = run(SHARP, (IMAGES, LABELS), "clean", **given).summary.set_index(
        ["condition", "metric"]
    )
    for name, images in (("", IMAGES), ("s", IMAGES[:70]), ("t", IMAGES.flip(2))):
        confidence, answer = SHARP(images).detach().softmax(1).max(1)
        confidence, right = confidence.numpy(), (answer == LABELS[: len(images)]).numpy()
        assert summary.value[name, "ece"] == pytest.approx(
            by_definition(confidence, right), abs=1e-6
        )
        assert summary.value[name, "confident_errors"] == (confidence[~right] >= 0.9).mean() > 0


def test_corruptions_have_one_calibration_error_over_all_their_answers():
    settings = {"corruptions.names": "contrast,shot_noise", "corruptions.severities": "1,2"}
    results = run(SHARP, (IMAGES, LABELS), "corruptions", settings=settings)
    rows = results.records.query("study == 'corruptions'")
    expected = by_definition(rows.confidence.to_numpy(), rows.correct.to_numpy(float))
    assert value(results, "corruptions", "ece") == [pytest.approx(expected)]


@pytest.mark.parametrize(("images", "gap"), [(30, 0), (30, 0.2), (1000, 0), (1000, 0.05)])
def test_the_interval_covers_the_true_calibration_error(images, gap):
    rng, covered = np.random.default_rng(0), 0
    for _ in range(200):
        confidence = rng.uniform(0.4, 1, images)
        found = calibration(1.0 * (rng.random(images) < confidence - gap), confidence).error()
        covered += found.low <= gap <= found.high
    assert covered >= 190 and found.high - found.low < 6 / images**0.5


ENDINGS = {
    "softmax": lambda logits: logits.softmax(1),
    "log_softmax": lambda logits: logits.log_softmax(1),
    "per_cent": lambda logits: 100 * logits.softmax(1),
    "levels": lambda logits: (255 * logits.softmax(1)).round(),
    "eight_bits": lambda logits: (255 * logits.softmax(1)).floor() / 255,
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_models_own_probabilities_are_its_confidence(ending):
    model = {"m": lambda x: ENDINGS[ending](SHARP(x)).detach().numpy()}
    records = run(model, (IMAGES, LABELS), "clean").records
    expected = SHARP(IMAGES).detach().softmax(1).amax(1)[records.image.astype(int).to_list()]
    assert list(records.confidence) == pytest.approx(expected.tolist(), abs=1 / 255)


@pytest.mark.parametrize("ending", [lambda logits: logits.argmax(1), torch.sigmoid])
def test_a_model_that_gives_no_probabilities_has_no_calibration(ending):
    model = {"m": {"model": lambda x: ending(SHARP(x)).detach().numpy(), "classes": list("abc")}}
    results = run(model, (IMAGES, LABELS), "clean")
    assert results.records.confidence.isna().all() and not value(results, "clean", "ece")


def test_an_attacked_answer_has_the_confidence_of_its_example():
    records = run(
        SHARP, (IMAGES, LABELS), "default", eps=0.01, limit=20, export="exact", out="run"
    ).records
    assert records.confidence.notna().all()
    examples = records.query("file != ''")
    pixels = torch.tensor(np.stack([np.load(Path("run", file)) for file in examples.file]))
    expected = SHARP(pixels).detach().softmax(1).amax(1)
    assert list(examples.confidence) == pytest.approx(expected.tolist(), abs=1e-5)


def test_an_export_gets_its_agreement_and_its_flipped_images():
    def export(pixels):
        return (SHARP(pixels) + torch.tensor([1.0, 0, 0])).detach().numpy()

    float_ = {"model": SHARP, "classes": ["cat", "dog", "fox"]}
    results = run(
        {"float": float_, "int8": {"model": export, "reference": "float"}},
        (IMAGES, LABELS),
        "clean",
    )
    differs = np.flatnonzero(export(IMAGES).argmax(1) != SHARP(IMAGES).argmax(1).numpy())
    assert value(results, "clean", "agreement") == [pytest.approx(1 - len(differs) / 150)]
    flipped = results.failures.query("study == 'flipped'")
    assert sorted(flipped.image.astype(int)) == list(differs) != []
    assert set(flipped.prediction) == {"cat"} and set(flipped.original) == {"dog", "fox"}
    assert f"int8 and float disagree on {len(differs)} of the 150 images." in results.verdict


class Normalised(nn.Sequential):
    def forward(self, pixels):
        return super().forward((pixels - 0.1) / 0.8)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("inside", slow_but([False, True], False))
def test_the_default_command_attacks_an_onnx_export_as_hard_as_its_original(inside, few_rounds):
    network, data = convnet(), labelled(Normalised(convnet()), 24)
    exported = Normalised(network) if inside else network
    torch.onnx.export(exported.eval(), (data[0][:2],), "net.onnx", dynamo=False)
    models = {"float": {"model": network, "mean": 0.1, "std": 0.8}}
    results = run(
        models | {"onnx": {"model": "net.onnx", "reference": "float"}}, data, "default", eps=0.01
    )
    assert value(results, "clean", "agreement") == [1]
    original, export = value(results, "worst_case", "accuracy")
    assert 0 < original == export < 1
    assert "float and onnx agree on all 24 images" in results.verdict.replace(
        "onnx and float", "float and onnx"
    )


@pytest.mark.filterwarnings("ignore")
def test_an_export_of_an_export_is_read_and_attacked_as_the_first_model_is():
    network, data = convnet(), labelled(Normalised(convnet()), 24)
    torch.onnx.export(network, (data[0][:2],), "net.onnx", dynamo=False)
    models = {"float": {"model": network, "mean": 0.1, "std": 0.8}}
    models["onnx"] = {"model": "net.onnx", "reference": "float"}
    models["int8"] = {"model": "net.onnx", "reference": "onnx"}
    results = run(models, data, "fgsm", eps=0.01)
    assert value(results, "clean", "accuracy") == [1, 1, 1]
    assert len(set(accuracies := value(results, "fgsm", "accuracy"))) == 1 > accuracies[0]


def test_a_reference_must_be_a_model_of_the_run():
    with pytest.raises(BrittleError, match="must name another model of the run: a"):
        run({"a": SHARP, "b": {"model": SHARP, "reference": "c"}}, (IMAGES, LABELS))
