"""Universal perturbations: the fit, the held-out score, the control and the saved files."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file
from timm.models.mlp_mixer import MlpMixer
from torch.nn.functional import cross_entropy
from toys import Wrapped, convnet, labelled, pixels, run, seeded

from brittle import BrittleError

MODEL = convnet(8)
IMAGES, LABELS = DATA = labelled(MODEL, 120)
RADIUS, NOISE = 4 / 255, "(random noise)"


def universal(model=MODEL, data=DATA, eps=RADIUS, settings=(), **arguments):
    settings = {f"universal.{key}": its for key, its in ({"batches": 30} | dict(settings)).items()}
    return run({"net": model}, data, "universal", eps=eps, settings=settings, **arguments)


def errors(results):
    return (
        results.summary.query("study == 'universal' and metric == 'error'")
        .set_index("source")
        .value
    )


def saved(folder="run"):
    (file,) = Path(folder, "perturbations/universal").glob("net-*")
    return file, load_file(file)["perturbation"]


@pytest.mark.figures
def test_it_beats_noise_on_images_that_it_never_saw():
    fitted = set()

    def forward(net, images):
        if images.requires_grad and images.max() < 0.9:
            fitted.update(torch.cdist(images.flatten(1), IMAGES.flatten(1)).argmin(1).tolist())
        return net(images)

    results = universal(Wrapped(MODEL, forward), settings={"batches": 100}, out="run")
    scored = sorted(set(results.records.query("study == 'universal'").image.astype(int)))
    assert len(scored) == len(fitted) == 60
    assert not fitted & set(scored)
    _, perturbation = saved()
    wrong = MODEL(IMAGES[scored] + perturbation).argmax(1) != LABELS[scored]
    assert errors(results)["net"] == pytest.approx(wrong.float().mean())
    assert errors(results)["net"] > errors(results)[NOISE] + 0.25
    assert results.records.query("source == @NOISE").distance.min() == pytest.approx(
        RADIUS, rel=1e-4
    )
    assert Path("run/figures/universal-linf-perturbations.png").exists()


def test_the_papers_protocol_is_plain_adam_in_sheet_order_without_clipping():
    images = (3 * IMAGES[:50] - 1).clamp(0, 1)
    labels = MODEL(images).argmax(1)
    expected = torch.zeros(3, 8, 8, requires_grad=True)
    optimiser = torch.optim.Adam([expected], 0.005, maximize=True)
    for batch in list(torch.arange(50).split(20)) * 3:
        optimiser.zero_grad()
        cross_entropy(MODEL(images[batch] + expected), labels[batch]).backward()
        optimiser.step()
        expected.data.clamp_(-RADIUS, RADIUS)
    results = universal(
        data=(images, labels), settings={"batches": 9}, protocol="paper", batch_size=7, out="run"
    )
    assert torch.allclose(saved()[1], expected, atol=1e-5)
    assert errors(results)["net"] == pytest.approx(
        (MODEL(images + expected).argmax(1) != labels).float().mean()
    )
    assert set(results.records.status) == {"ok"}
    with pytest.raises(BrittleError, match="saw 50 images, not 30"):
        universal(
            data=(images, labels), settings={"batches": 9}, protocol="paper", limit=30, out="run"
        )


@pytest.mark.filterwarnings("ignore:net")
@pytest.mark.parametrize("protocol", [None, "paper"])
def test_a_zero_perturbation_scores_exactly_a_mixers_clean_error(protocol):
    mixer = seeded(lambda: MlpMixer(5, img_size=8, patch_size=2, num_blocks=2, embed_dim=16)).eval()
    seeded(lambda: torch.nn.init.normal_(mixer.head.weight))  # it starts at zero
    mixer = Wrapped(mixer, lambda inner, images: inner(10 * (images - 0.5)))
    labels = mixer(images := pixels(60)).argmax(1)
    assert len(labels.unique()) > 1
    labels[:6] = (labels[:6] + 1) % 5
    save_file({"perturbation": torch.zeros(3, 8, 8)}, "zero.safetensors")
    settings = {"saved": "zero.safetensors"}
    results = universal(mixer, (images, labels), None, settings, protocol=protocol)
    assert errors(results)["zero (saved)"] == pytest.approx(0.1)
    clean = results.records.query("study == 'clean'").prediction
    assert list(results.records.query("source == 'zero (saved)'").prediction) == list(clean)


def test_a_saved_perturbation_applies_in_a_later_run():
    universal(out="run")
    file, perturbation = saved()
    images, labels = labelled(MODEL, 40, seed=7)
    expected = (MODEL(images + perturbation).argmax(1) != labels).float().mean()
    for place in (str(file), "run"):
        results = universal(lambda x: MODEL(x), (images, labels), None, {"saved": place})
        assert errors(results)["net (saved)"] == pytest.approx(expected)
        assert not results.notes
    assert "fitted on 60 of these images" in universal(eps=None, settings={"saved": "run"}).notes[0]
    with pytest.raises(BrittleError, match=r"has shape \(3, 8, 8\)"):
        universal(eps=None, settings={"saved": "run"}, size=16)
    Path("page.safetensors").write_text("<html>")
    with pytest.raises(BrittleError, match=r"page\.safetensors is no safetensors file"):
        universal(eps=None, settings={"saved": "page.safetensors"})


def test_fitting_resumes_where_it_was_stopped(monkeypatch):
    monkeypatch.setattr("brittle.studies.universal.CHECKPOINT_EVERY", 0)
    steps, stop_at = [], [18]

    def forward(net, images):
        if images.requires_grad and len(images) == 20:  # a batch of the fit, and no probe
            steps.append(len(images))
            if len(steps) in stop_at:
                raise KeyboardInterrupt
        return net(images)

    with pytest.raises(KeyboardInterrupt):
        universal(Wrapped(MODEL, forward), out="run")
    resumed = universal(Wrapped(MODEL, forward), out="run")
    assert len(steps) == 30 + 1
    pd.testing.assert_frame_equal(resumed.records, universal(out="whole").records)
    assert torch.equal(saved()[1], saved("whole")[1])


def test_after_a_trial_the_full_run_fits_on_its_own_half():
    universal(limit=4, out="run")
    grown, fresh = universal(out="run"), universal(out="fresh")
    pd.testing.assert_frame_equal(grown.records, fresh.records)
    assert torch.equal(saved()[1], saved("fresh")[1])
    assert "fitted again, on 60 images in place of 2" in grown.notes[0]
    assert universal(limit=100, out="run").records.equals(grown.records)


def test_a_fit_is_not_discarded_while_one_of_its_models_is_absent():
    settings = {"universal.batches": 2}
    run({"a": MODEL, "b": MODEL}, DATA, "universal", settings=settings, limit=4, out="run")
    with pytest.raises(BrittleError, match=r"fitted again.*name all of a, b"):
        run({"a": MODEL}, DATA, "universal", settings=settings, out="run")


def test_more_images_are_scored_with_the_same_perturbation():
    universal(limit=40, out="run", settings={"fit_images": 20})
    before = saved()[1]
    results = universal(out="run", settings={"fit_images": 20})
    assert torch.equal(saved()[1], before)
    assert set(results.summary.query("study == 'universal' and metric == 'error'").n) == {100}


def test_too_few_images_are_refused():
    with pytest.raises(BrittleError, match="Use more images"):
        universal(limit=1)


@pytest.mark.usefixtures("no_remedies")
def test_a_model_with_no_gradient_is_flagged():
    with pytest.warns(UserWarning, match="gradient was exactly zero"):
        results = universal(Wrapped(MODEL, lambda net, images: net(images.detach())))
    assert np.isnan(errors(results)["net"])
