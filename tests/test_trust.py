"""Models that look robust and aren't fail a check. A right figure carries no warning."""

import warnings

import pytest
import torch
from torch import nn
from toys import Wrapped, convnet, exact_distances, labelled, linear, run, value

MODEL = linear(4)
DATA = labelled(MODEL, 80)
RADIUS = 0.01
TRUE_ACCURACY = (exact_distances(MODEL, *DATA, "linf") > RADIUS).mean()
SHORT = {"autoattack.steps": 20, "autoattack.queries": 1500}


class OneHot(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = MODEL

    def forward(self, images):
        logits = self.inner(images)
        return (logits == logits.amax(1, keepdim=True)).float()


def suspected(model, studies="pgd", **arguments):
    """Run an odd model beside a plain one, and see that only the odd one fails a check."""
    arguments.setdefault("eps", RADIUS)
    with warnings.catch_warnings(action="ignore"):
        results = run({"plain": MODEL, "odd": model}, DATA, studies, **arguments)
    assert set(results.checks.query("not passed").model) == {"odd"}
    assert not any(note.startswith("plain") for note in results.notes)
    return results


@pytest.mark.filterwarnings("error::UserWarning")
def test_an_honest_model_gets_no_warning():
    model = convnet()
    settings = {"autoattack.queries": 300, "square.queries": 300}
    studies = "fgsm,pgd,fmn,square,autoattack"
    assert not run(model, labelled(model), studies, eps=[0.002, 0.01], settings=settings).notes


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("forward", [lambda f, x: f(x).softmax(1), lambda f, x: 1000 * f(x)])
def test_softmax_and_scaled_logits_give_the_plain_worst_case_and_no_warning(forward):
    results = run(Wrapped(MODEL, forward), DATA, "pgd,autoattack", eps=RADIUS, settings=SHORT)
    assert value(results, "worst_case", "accuracy") == pytest.approx([TRUE_ACCURACY], abs=0.013)
    assert not results.notes


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_model_that_shows_no_gradient_and_no_scores_has_no_figure_under_attack():
    results = suspected(torch.jit.script(OneHot()))
    assert results.records.query("model == 'odd'").correct.all()
    assert {key for key in results.metrics if key.startswith("odd")} == {"odd/clean/accuracy"}
    assert "odd's figure is withheld" in results.verdict and "holds longest" not in results.verdict


def test_noise_in_evaluation_mode_is_found():
    suspected(Wrapped(MODEL, lambda f, x: f(x + 0.003 * torch.randn_like(x))), "fgsm")


def test_logits_that_overflow_leave_a_folder_that_resumes():
    model = Wrapped(linear(), lambda inner, images: 1e37 * inner(images))
    for _ in range(2):
        results = run(model, labelled(linear(), 8), "fgsm", out="run")
    assert len(results.records.query("study == 'clean'")) == 8


def test_an_image_with_a_nan_gradient_is_not_robust_in_the_worst_case():
    def forward(inner, images):
        return inner(images) + 0 * (images[:, 0, 0, :1] - images[:, 0, 0, :1].detach()).sqrt()

    results = suspected(Wrapped(MODEL, forward), "pgd,square", settings={"square.queries": 50})
    assert set(results.summary.query("condition == 'nan'").study) == {"pgd", "worst_case"}
    assert "Its logits or gradient were NaN on 80 of the 80 images." in results.verdict
    assert results.summary.query("study == 'square'").value.notna().all()


def test_an_offset_or_a_masked_class_doesnt_hide_noise():
    offset = torch.tensor([50, 50, 50, -1e4])
    suspected(Wrapped(MODEL, lambda f, x: f(x + 0.003 * torch.randn_like(x)) + offset), "fgsm")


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
