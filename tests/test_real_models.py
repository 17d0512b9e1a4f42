"""Real weights from the Hugging Face Hub, on the NeurIPS-2017 images where they are at hand."""

import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from toys import run

pytestmark = pytest.mark.slow

VIT, RESNET_18, RESNET_50 = (
    "google/vit-base-patch16-224",
    "timm/resnet18.a1_in1k",
    "timm/resnet50.a1_in1k",
)

# For the first 12 images of the sheet: timm's own predictions, and which images are still right
# under the paper's protocol, by FGSM's formula and by Foolbox 3.3.4's PGD. Radii are in 1/255.
PREDICTIONS = {
    VIT: [302, 907, 243, 559, 438, 990, 949, 853, 609, 511, 582, 915],
    RESNET_18: [305, 883, 243, 559, 438, 990, 949, 853, 609, 511, 582, 915],
    RESNET_50: [305, 883, 243, 559, 438, 990, 949, 853, 609, 511, 582, 915],
}
VERDICTS = {
    ("fgsm", 0.1): "010011010001",
    ("fgsm", 0.3): "010000000001",
    ("fgsm", 0.5): "000000000001",
    ("fgsm", 1.0): "000000000001",
    ("fgsm", 3.0): "000000000000",
    ("pgd", 0.1): "010001010001",
}


@pytest.fixture
def first_images(neurips):
    lines = (neurips / "images.csv").read_text(encoding="utf-8").splitlines()[:13]
    Path("first.csv").write_text("\n".join(lines), encoding="utf-8")
    Path("images").symlink_to(neurips / "images")
    return [line.partition(",")[0] for line in lines[1:]]


def test_clean_predictions_match_the_reference(first_images):
    records = run(list(PREDICTIONS), "first.csv", "clean").records.set_index(["model", "image"])
    assert {m: list(records.prediction[m][first_images]) for m in PREDICTIONS} == PREDICTIONS


def test_paper_protocol_matches_the_reference(first_images):
    results = run(
        RESNET_18, "first.csv", "quick", protocol="paper", settings={"pgd.eps": "0.1/255"}
    )
    right = results.records.set_index(["study", "eps", "image"]).sort_index().correct
    disagreements = sum(
        right[study, levels / 255, image] != (expected == "1")
        for (study, levels), verdicts in VERDICTS.items()
        for image, expected in zip(first_images, verdicts, strict=True)
    )
    assert disagreements <= 1  # of 72: another processor may flip a borderline image


def own_answers(name, images):
    if name.startswith("timm/"):
        net = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
        return net(torch.stack(list(map(transform, images)))).argmax(1).tolist()
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(images, return_tensors="pt")
    net = transformers.AutoModelForImageClassification.from_pretrained(name)
    return net(**inputs).logits.argmax(1).tolist()


@pytest.mark.parametrize("name", [*PREDICTIONS, "microsoft/resnet-50"])
@torch.no_grad()
def test_alone_on_photographs_of_mixed_shapes_it_answers_as_in_its_library(name, neurips):
    draw, images = np.random.default_rng(0), []
    Path("photos").mkdir()
    for index, file in enumerate(sorted((neurips / "images").iterdir())[:40]):
        images.append(Image.open(file).convert("RGB").crop((0, 0, *draw.integers(120, 300, 2))))
        images[-1].save(f"photos/{index:02}.png")
    records = run(name, "photos", "clean").records.sort_values("image")
    assert list(records.prediction) == own_answers(name, images)


def test_plain_compare_runs_a_vit_and_a_resnet_on_the_sample(command):
    code, out, _ = command("compare", "--study", "fgsm", "--eps", "3/255", "--out", "run")
    assert code == 0
    assert "Cannot tell which model breaks first" in out
    page = Path("run/report.html").read_text(encoding="utf-8")
    assert "too few to rank models" in page
    assert "--data neurips2017" in page
    models = json.loads(Path("run/run.json").read_text(encoding="utf-8"))["models"]
    assert (models[VIT]["mean"], models[RESNET_50]["mean"]) == ([0.5] * 3, [0.485, 0.456, 0.406])
    assert "mean 0.5, 0.5, 0.5" in page
    assert "mean 0.485, 0.456, 0.406" in page
    assert models[RESNET_50]["search"] == "batch norms folded, channels-last"
