"""Runs the examples of the README and the manual, with tiny models in place of the named ones."""

import json
import re
import shlex
from pathlib import Path

import pytest
import timm
import torch
import torchattacks
from safetensors.torch import save_file
from torch import nn
from toys import Wrapped, brief, colour_folders, colour_model, labelled, linear, seeded, slow_but

import brittle
import brittle.api
import brittle.paper.one_recipe.experiment  # now, or these would keep the stand-in for the settings
from brittle.config import settings
from brittle.core.imagenet import synsets
from brittle.data import open_source
from brittle.models.classifier import Checkpoint

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
MAIN_PAGES = ROOT / "README.md", ROOT / "docs/python.md"
NAMES = ("cat", "dog", "fox")
SHORT = brief("autoattack") | brief("hopskipjump") | {"universal.batches": 2, "boundary.steps": 5}


def blocks(page):
    return re.findall(r"```(sh|python|toml)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture
def workshop(monkeypatch, few_rounds):
    """The files and variables that the examples speak of."""
    for folder, classes in (("val", NAMES), ("photos", NAMES), ("imagenet", synsets()[:3])):
        colour_folders(Path(folder), 4, classes)
    colour_folders(Path("imagenet-c/fog/1"), 1, synsets()[:3])
    rows = [f"{name}/{index}.png,{name}" for name in NAMES for index in range(4)]
    rows = [f"{row},{('old', 'new')[index % 2]}" for index, row in enumerate(rows)]
    Path("photos/labels.csv").write_text("\n".join(["image,label,camera", *rows]))
    colour_folders(Path("shoe_shop"), 2, NAMES[:2])
    create = timm.create_model

    def narrow(name, *given, **options):
        layout = {"layers": (1, 1, 1, 1), "channels": (4, 4, 4, 4)} if name == "resnet18" else {}
        return create(name, *given, **options | layout)

    monkeypatch.setattr(timm, "create_model", narrow)
    names = (
        "best",
        "baseline/seed0",
        "baseline/seed1",
        "ours/seed0",
        "ours/seed1",
        "plain",
        "noisy",
    )
    for seed, name in enumerate(names):
        Path(name).parent.mkdir(exist_ok=True)
        network = seeded(lambda: narrow("resnet18", num_classes=3), seed)
        save_file(network.state_dict(), f"{name}.safetensors")

    def from_hub(source, normalised, backbone):
        classes = NAMES if "checkpoints" in source else (*NAMES, *synsets()[:3])
        doubled = Wrapped(colour_model(), lambda net, x: net(x).repeat(1, len(classes) // 3))
        return Checkpoint(doubled, source, classes=classes)

    gather = settings.gather_settings

    def scaled_down(models, config, overrides, **given):
        given |= {"size": 8, "allow_chance": True}
        return gather(models, config, SHORT | (overrides or {}), **given)

    monkeypatch.setattr("brittle.models.hub.from_hub", from_hub)
    monkeypatch.setattr("brittle.data.download_neurips", lambda: open_source("val"))
    for module in ("config.settings", "api"):
        monkeypatch.setattr(f"brittle.{module}.gather_settings", scaled_down)
    images, labels = data = labelled(linear(), 4)
    net = nn.Sequential(colour_model())
    given = {"my_module": linear(), "images": images, "labels": labels, "net": net, "names": NAMES}
    return given | {
        "__name__": "__main__",
        "models": linear(),
        "data": data,
        "model": linear(),
        "held_out": data,
        "brittle": brittle,
        "torchattacks": torchattacks,
    }


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "page",
    slow_but([page for page in PAGES if blocks(page)], *MAIN_PAGES),
    ids=lambda page: page.stem,
)
def test_the_examples_run(page, workshop, command):
    for language, code in blocks(page):
        code = re.sub(r'(?s)\["t-shirt.*"boot"]', json.dumps(NAMES), code)
        if language == "python":
            Path("night.py").write_text(code, encoding="utf-8")
            with torch.set_grad_enabled(".backward()" in code):
                exec(code, workshop)
        elif language == "toml":
            for name in ("ship.toml", "run.toml"):
                Path(name).write_text(code, encoding="utf-8")
            data = ["--data", "val"] * ("data =" not in code)
            status, _, err = command("compare", "--config", "run.toml", *data)
            assert status == 0, err
        else:
            for line in code.replace("\\\n", " ").splitlines():
                if (words := shlex.split(line, comments=True))[:1] == ["brittle"]:
                    status, _, err = command(*words[1:])
                    assert status == (3 if words[1] == "check" else 0), (line, err)
                    if words[1] == "check":  # it found its results, but 12 images prove nothing
                        checks = json.loads(command(*words[1:], "--json")[1])["checks"]
                        assert {c["reason"] for c in checks} == {"too_few_images"}, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text(encoding="utf-8")):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.is_file(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in anchors, link
