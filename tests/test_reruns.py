"""A folder is reused only by the models that made its records, and always by those."""

from itertools import product
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file
from test_black_boxes import WEIGHT, onnx_file
from toys import Wrapped, convnet, labelled, linear, run_unanalysed, run_unreported, slow_but

from brittle import BrittleError
from brittle.analysis.statistics import first_column_p

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.usefixtures("short_probe", "no_remedies"),
]

MODEL = linear()
IMAGES, LABELS = DATA = labelled(MODEL, 60)
SLOPE = (MODEL[1].weight[1] - MODEL[1].weight[0]).detach().numpy()


def run(model, studies="clean", data=DATA, **given):
    return run_unanalysed({"m": model}, data, studies, out="run", **given).records


def black_box(margin, form="labels"):
    """A model of two classes whose weights are in no tensor."""

    def answer(images):
        lead = margin(images.numpy().reshape(len(images), -1) - 0.5)
        return (lead > 0).astype(int) if form == "labels" else np.eye(2)[(lead > 0).astype(int)]

    return {"model": answer, "classes": ["0", "1"]}


def margin(flat):
    return flat @ SLOPE


def changed_at(*images):
    """The same margin, but turned round close to these images."""
    centres = torch.stack(images).flatten(1).numpy() - 0.5

    def changed(flat):
        is_near = np.linalg.norm(flat[:, None] - centres, axis=2).min(1) < 0.5
        return np.where(is_near, -1, 1) * margin(flat)

    return changed


@pytest.mark.parametrize("form", ["labels", "probabilities"])
def test_one_other_answer_is_noticed_even_beyond_the_commands_limit(form):
    last = int(run(black_box(margin, form)).image.iloc[-2])  # which is no close call
    run(black_box(margin, form), limit=2)
    with pytest.raises(BrittleError, match=f"gave another answer for the image {last}\\."):
        run(black_box(changed_at(IMAGES[last]), form), limit=2)


def test_a_black_box_with_the_same_clean_answers_is_known_by_its_adversarial_ones():
    def nearest(flat):  # no small change moves it
        centres = IMAGES.flatten(1).numpy() - 0.5
        distances = np.linalg.norm(flat[:, None] - centres, axis=2)
        return np.where(distances.min(1) < 0.7, margin(centres)[distances.argmin(1)], margin(flat))

    given = {"eps": 0.02, "settings": {"hopskipjump.queries": 150}, "limit": 4}
    run(black_box(margin), "hopskipjump", **given)
    with pytest.raises(BrittleError, match="another answer for an adversarial example"):
        run(black_box(nearest), "hopskipjump", **given)


def test_two_black_boxes_that_are_right_on_every_image_are_told_apart():
    images = 0.5 + 0.2 * (2 * LABELS - 1).view(-1, 1, 1, 1) + (IMAGES - 0.5) / 10
    before, after = (lambda f, at=at: f.mean(1) - at * (f.std(1) < 0.1) for at in (-0.1, 0.1))
    assert run(black_box(before), data=(images, LABELS)).correct.all()
    with pytest.raises(BrittleError, match="another answer for a blend"):
        run(black_box(after), data=(images, LABELS))


@pytest.mark.parametrize("location", ["net.onnx.data", f"weights/{'w' * 130}"])
def test_the_weights_beside_an_onnx_file_are_hashed(location):
    def saved(weight):
        graph = onnx.load(onnx_file(weight=weight))
        Path("weights").mkdir(exist_ok=True)
        Path(location).unlink(missing_ok=True)
        onnx.save(
            graph, "net.onnx", save_as_external_data=True, location=location, size_threshold=0
        )
        return "net.onnx"

    data = labelled(linear(3), 10)
    for _ in range(2):
        run(saved(WEIGHT), data=data)
    with pytest.raises(BrittleError, match="has other weights"):
        run(saved(WEIGHT * np.float32(1.00001)), data=data)


@pytest.mark.parametrize("form", ["labels", "probabilities"])
def test_answers_on_the_boundary_may_round_the_other_way(form):
    flat = IMAGES.flatten(1).double().numpy() - 0.5
    flat[::2] -= np.outer(margin(flat[::2]) / (SLOPE @ SLOPE), SLOPE)
    data = torch.tensor(flat + 0.5).float().view_as(IMAGES), LABELS
    given = {"studies": "boundary", "settings": {"boundary.steps": 50}, "limit": 12}
    first = run(black_box(lambda flat: margin(flat) + 1e-5, form), data=data, **given)
    assert run(black_box(lambda flat: margin(flat) - 1e-5, form), data=data, **given).equals(first)


@pytest.mark.parametrize("step", [1e-6, 0.05])
def test_a_model_that_rounds_coarsely_may_round_otherwise_on_another_processor(step):
    def rounding(offset):
        return lambda x: ((network(x) / step + offset).round() - offset) * step

    network = convnet()
    given = {"data": labelled(network, 60), "studies": "square", "eps": 0.02}
    given["settings"] = {"square.queries": 20}
    first = run(rounding(torch.zeros(4)), **given)
    assert run(rounding(torch.tensor([0.5, 0.1, 0.3, 0.7])), **given).equals(first)


@pytest.mark.parametrize(("before", "after"), [(255, 31), (31, 15), (63, 31)])
def test_a_defence_that_coarsens_its_pixels_further_is_not_taken_for_rounding(before, after):
    def coarsening(levels):
        return Wrapped(
            network, lambda net, x: net(x + ((x * levels).round() / levels - x).detach())
        )

    data = labelled(network := convnet(), 20)
    first = run(coarsening(before), data=data)
    assert run(coarsening(before), data=data).equals(first)
    with pytest.raises(BrittleError, match="computes otherwise"):
        run(coarsening(after), data=data)


def noisy(level, each_image=True):
    """A defence whose draws no seed fixes."""

    def forward(net, images):
        shape = images.shape if each_image else images.shape[1:]
        return net(images + level * torch.tensor(draws.standard_normal(shape)).float())

    draws = np.random.default_rng()
    return Wrapped(MODEL, forward)


@pytest.mark.parametrize(
    ("before", "after"), slow_but([(0.02, 0.2), (0.2, 0.02), (0.01, 0.0001)], (0.02, 0.2))
)
def test_a_defence_with_its_own_generator_is_refused_only_if_its_noise_has_changed(before, after):
    first = run(noisy(before))
    assert run(noisy(before)).equals(first)
    with pytest.raises(BrittleError, match="other answers than chance can explain"):
        run(noisy(after))


def test_so_is_one_that_draws_once_for_a_whole_batch():
    first = run(noisy(0.1, each_image=False), limit=20)
    assert run(noisy(0.1, each_image=False), limit=20).equals(first)


def test_the_rank_test_counts_every_choice_of_a_first_column():
    table = np.random.default_rng(0).integers(0, 4, (5, 3)).astype(float)
    ranks = pd.DataFrame(table).rank(axis=1).to_numpy()
    totals, found = np.array([sum(choice) for choice in product(*ranks)]), ranks[:, 0].sum()
    tail = min((totals <= found).mean(), (totals >= found).mean())
    assert tail < 0.5
    assert first_column_p(table + 1e-9 * np.arange(3), 1e-6) == pytest.approx(2 * tail)


@pytest.mark.parametrize(
    ("weights", "file"), [("seed*.safetensors", "seed{}"), ("*/best.safetensors", "{}/best")]
)
def test_a_seed_whose_file_is_gone_leaves_its_group(weights, file):
    files = [Path(file.format(seed) + ".safetensors") for seed in range(3)]
    for seed, path in enumerate(files):
        path.parent.mkdir(exist_ok=True)
        save_file(linear(seed=seed).state_dict(), path)

    def results(weights, out):
        models = {"ours": {"model": MODEL, "weights": weights}}
        given = {"limit": 10, "allow_chance": True, "eps": 0.01, "settings": {"transfer.steps": 2}}
        return run_unreported(models, DATA, "transfer", out=out, **given)

    results(weights, "run")
    assert list(results(files[:2], "run").scorecard.members) == [3]  # its file is still there
    files[2].unlink()
    with pytest.warns(UserWarning, match="weights file is gone"):
        again = results(weights, "run")
    pd.testing.assert_frame_equal(again.summary, results(weights, None).summary)
    assert list(again.scorecard.members) == [2]
    assert list(Path("run/superseded").glob("*/records/clean-*"))
