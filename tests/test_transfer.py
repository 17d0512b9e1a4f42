"""The transfer matrix, against torchattacks."""

import gc
import weakref
from pathlib import Path

import pandas as pd
import pytest
import torchattacks
from toys import Wrapped, convnet, labelled, linear, run, seeded

from brittle.runner import cache

FIRST = convnet()
MODELS = {
    "a": FIRST,
    "b": Wrapped(FIRST, lambda net, images: net(images) + 3 * OTHER(images)).eval(),
}
OTHER = linear(4).requires_grad_(False)
IMAGES, LABELS = labelled(FIRST, 60)
RADIUS = 1 / 255


def counting(model, passes):
    def forward(inner, images):
        if images.requires_grad and images.max() < 0.9:  # not a probe of noise
            passes.append(len(images))
        return inner(images)

    return Wrapped(model, forward)


@pytest.mark.parametrize("protocol", [None, "paper"])
def test_every_cell_is_what_torchattacks_examples_give(protocol):
    results = run(MODELS, (IMAGES, LABELS), "transfer", eps=[RADIUS, 0.02], protocol=protocol)
    cells = results.summary.query("study == 'transfer' and source != ''")
    assert len(cells) == 2 * 2 * 2 * 3
    for (source, radius), rows in cells.groupby(["source", "eps"]):
        examples = torchattacks.BIM(MODELS[source], radius, radius * 20 / 16 / 7, 7)(IMAGES, LABELS)
        for target, model in MODELS.items():
            wrong, was_right = (
                model(examples).argmax(1) != LABELS,
                model(IMAGES).argmax(1) == LABELS,
            )
            found = rows[rows.model == target].set_index("metric").value
            assert found.error == pytest.approx(wrong.float().mean().item(), abs=0.02)
            assert found.fooled == pytest.approx(wrong[was_right].float().mean().item(), abs=0.025)
    assert not (MODELS["b"](IMAGES).argmax(1) == LABELS).all()  # so error and fooled differ


def test_every_step_runs_on_every_image_and_only_once(no_remedies):
    passes = []
    models = {name: counting(model, passes) for name, model in MODELS.items()}
    run({"b": models["b"]}, (IMAGES, LABELS), "transfer", out="run")
    assert sum(passes) == 7 * 60  # though it gets some wrong when clean, and the rest soon after
    resumed = run({"b": models["b"], "a": models["a"]}, (IMAGES, LABELS), "transfer", out="run")
    assert sum(passes) == 2 * 7 * 60
    fresh = run(dict(reversed(MODELS.items())), (IMAGES, LABELS), "transfer", batch_size=7)
    pd.testing.assert_frame_equal(resumed.records, fresh.records)
    assert {"transfer-linf.png", "transfer-linf-error.md", "transfer-linf-fooled.tex"} <= {
        path.name for path in Path("run").glob("*/transfer*.*")
    }


def test_pairs_that_never_met_are_left_blank_and_named():
    run({"a": FIRST}, (IMAGES, LABELS), "transfer", out="run")
    results = run({"b": MODELS["b"]}, (IMAGES, LABELS), "transfer", out="run")
    assert any("lacks some pairs" in note for note in results.notes)
    assert len(results.summary.query("study == 'transfer' and metric == 'error'")) == 2


def test_models_of_two_sizes_share_one_image_space():
    large = {
        "model": seeded(lambda: Wrapped(FIRST, lambda net, x: net(x[..., ::2, ::2]))),
        "size": 16,
    }
    results = run({"small": {"model": FIRST, "size": 8}, "large": large}, IMAGES, "transfer")
    rows = results.records.query("study == 'transfer'")
    assert len(rows) == 4 * 60
    assert rows.distance.max() == pytest.approx(16 / 255, abs=2e-7)


@pytest.mark.usefixtures("no_remedies")
def test_a_transferred_example_fools_a_masked_model():
    masked = Wrapped(FIRST, lambda net, images: net(images.detach()))
    with pytest.warns(UserWarning, match="masked: .* gradient was exactly zero"):
        results = run({"a": FIRST, "masked": masked}, (IMAGES, LABELS), "transfer", eps=0.01)
    rows = results.summary.query("study == 'transfer' and source == 'a' and metric == 'accuracy'")
    assert list(rows.value) == [rows.value.iloc[0]] * 2
    assert rows.value.iloc[0] < 0.3


def test_a_nan_on_the_source_is_a_failure_on_every_target():
    def forward(net, images):
        return net(images) + 0 * (images[:, 0, 0, :1] - IMAGES[0, 0, 0, 0]).abs().sqrt()

    results = run({"a": FIRST, "nan": Wrapped(FIRST, forward)}, (IMAGES, LABELS), "transfer")
    assert results.checks.query("name == 'nan'").measured.str.contains("on 1 of the 60").all()
    failed = results.records.query("status != 'ok'")
    assert set(zip(failed.model, failed.source, failed.image.astype(int), strict=True)) == {
        ("a", "nan", 0),
        ("nan", "nan", 0),
    }


@pytest.mark.parametrize("room", [0, 2**30])
def test_models_stay_loaded_only_while_they_fit(room, monkeypatch):
    monkeypatch.setattr(cache, "IDLE_BYTES", room)
    alive, most, load = weakref.WeakSet(), [], cache.load_model

    def watched(*arguments):
        gc.collect()
        most.append(len(alive))
        alive.add(model := load(*arguments))
        return model

    monkeypatch.setattr(cache, "load_model", watched)
    settings = {"universal.batches": 2}
    run(MODELS, (IMAGES, LABELS), "transfer,universal", settings=settings)
    assert most == list(range(len(MODELS))) if room else set(most) == {0}
