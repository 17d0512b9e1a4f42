"""Models that look robust and aren't, each with its warning. Honest models get none."""

from pathlib import Path

import numpy as np
import pytest
import torch
from toys import Wrapped, convnet, exact_distances, labelled, linear, run, value

MODEL = linear(4)
DATA = labelled(MODEL, 80)
RADIUS = 0.01
TRUE_ACCURACY = (exact_distances(MODEL, *DATA, "linf") > RADIUS).mean()
SHORT = {"autoattack.steps": 20, "autoattack.queries": 1500}


class ZeroBackward(torch.autograd.Function):
    @staticmethod
    def forward(_, images):
        return images.clone()

    @staticmethod
    def backward(_, gradient):
        return 0 * gradient


def flagged(forward, message, studies="pgd", **arguments):
    arguments.setdefault("eps", RADIUS)
    with pytest.warns(UserWarning, match="odd: ") as warnings:
        results = run({"plain": MODEL, "odd": Wrapped(MODEL, forward)}, DATA, studies, **arguments)
    assert any(message in str(warning.message) for warning in warnings)
    assert not any(note.startswith("plain") for note in results.notes)
    return results


@pytest.mark.filterwarnings("error::UserWarning")
def test_an_honest_model_gets_no_warning():
    model = convnet()
    settings = {"autoattack.queries": 300, "square.queries": 300}
    studies = "fgsm,pgd,fmn,square,autoattack"
    assert not run(model, labelled(model), studies, eps=[0.002, 0.01], settings=settings).notes


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda inner, images: inner(images).softmax(1), "probabilities, not logits"),
        (lambda inner, images: 1000 * inner(images), "saturated"),
    ],
)
def test_softmax_and_scaled_logits_give_the_plain_worst_case(forward, message):
    results = flagged(forward, message, "pgd,autoattack", settings=SHORT)
    assert value(results, "worst_case", "accuracy") == pytest.approx([TRUE_ACCURACY] * 2, abs=0.013)


@pytest.mark.parametrize(
    "forward",
    [
        lambda inner, images: inner(images.detach()),
        lambda inner, images: inner(ZeroBackward.apply(images)),
    ],
)
def test_a_blocked_backward_pass_is_beaten_by_square_and_never_ranked_plainly(forward):
    results = flagged(forward, "masked gradients", out="run")
    assert value(results, "pgd", "accuracy", "odd") == [1]
    assert "don't trust odd's result yet: its gradient is zero" in results.verdict
    assert "holds longest" not in results.verdict and "odd" not in set(results.comparisons.better)
    assert results.comparisons.warning.str.contains("zero").any()
    assert "Warning: odd: " in repr(results)
    assert "masked gradients" in Path("run/report.html").read_text(encoding="utf-8")

    results = flagged(forward, "a gradient-free attack broke", "square", out="run")
    assert value(results, "worst_case", "accuracy", "odd")[0] == pytest.approx(
        TRUE_ACCURACY, abs=0.03
    )


def test_square_winning_inside_autoattack_is_flagged():
    def misleading(inner, images):  # the right values, with the gradient reversed
        return inner(2 * images.detach() - images)

    results = flagged(misleading, "a gradient-free attack broke", "autoattack", settings=SHORT)
    assert "square" in set(results.records.query("model == 'odd'").attack)


def test_accuracy_that_doesnt_fall_is_flagged():
    flagged(lambda f, x: f(2 * x.detach() - x), "barely falls from 0.01 to 0.05", eps=[0.01, 0.05])


def test_noise_in_evaluation_mode_is_marked_unreliable():
    flagged(lambda inner, images: inner(images + 0.003 * torch.randn_like(images)), "unreliable")


def test_logits_that_overflow_leave_a_folder_that_resumes():
    model = Wrapped(linear(), lambda inner, images: 1e37 * inner(images))
    for _ in range(2):
        results = run(model, labelled(linear(), 8), "fgsm", out="run")
    assert "saturated" in results.verdict


def test_an_image_with_a_nan_gradient_is_not_robust_in_the_worst_case():
    def forward(inner, images):
        return inner(images) + 0 * (images[:, 0, 0, :1] - images[:, 0, 0, :1].detach()).sqrt()

    results = flagged(forward, "NaN", "pgd,square", settings={"square.queries": 50})
    assert value(results, "worst_case", "accuracy", "odd") == [0]
    assert value(results, "worst_case", "failures", "odd")[0] >= np.ceil(80 * TRUE_ACCURACY)


def test_an_offset_or_a_masked_class_doesnt_hide_noise():
    offset = torch.tensor([50, 50, 50, -1e4])
    flagged(lambda f, x: f(x + 0.003 * torch.randn_like(x)) + offset, "unreliable")


@pytest.mark.filterwarnings("error::UserWarning")
def test_classes_masked_with_minus_infinity_raise_no_alarm():
    masked = Wrapped(linear(6), lambda f, x: f(x) + torch.tensor([0, 0, 0, *[-torch.inf] * 3]))
    assert not run(masked, labelled(masked), "autoattack", eps=0.002, settings=SHORT).notes


@pytest.mark.filterwarnings("error::UserWarning")
def test_survivors_with_known_distances_are_no_plateau():
    assert not run(MODEL, DATA, "fmn", eps=[1e-7, 1e-6]).notes


def test_a_check_that_couldnt_be_made_is_named():
    results = run(MODEL, DATA, "pgd,square", settings={"square.queries": 20})
    assert any("weren't compared for masked gradients" in note for note in results.notes)


def test_the_interval_allows_for_images_with_no_verdict():
    def bounded_only_if_near(model, images, labels, eps):
        far = torch.from_numpy(exact_distances(MODEL, images, labels, "linf") > eps)
        return torch.where(far.view(-1, 1, 1, 1), images + 2 * eps, images)

    with pytest.warns(UserWarning, match="left its radius"):
        results = run(MODEL, DATA, (), attacks={"mine": bounded_only_if_near}, eps=RADIUS)
    row = results.summary.query("study == 'mine' and metric == 'accuracy'").iloc[0]
    assert row.n == round(80 * (1 - TRUE_ACCURACY))
    assert row.low < 1 - TRUE_ACCURACY < row.high == 1
