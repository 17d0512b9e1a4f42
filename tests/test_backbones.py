"""Linear probes and zero-shot classifiers, against their libraries' own logits."""

from pathlib import Path

import pytest
import timm
import torch
import torchvision
import transformers
from safetensors.torch import save_file
from timm.models._hub import save_for_hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import nn
from torch.nn.functional import normalize
from torchvision.transforms.functional import to_pil_image, to_tensor
from toys import COLOURS, colour_folders, convnet, labelled, pixels, run, seeded

from brittle import BrittleError
from brittle.config.models import ModelSpec
from brittle.models import load_model
from brittle.models.zero_shot import ClassTexts

PICTURES = [to_pil_image(image) for image in pixels(3, side=16)]
IMAGES = torch.stack([to_tensor(picture) for picture in PICTURES])
TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = TOWER | {"intermediate_size": 16, "image_size": 16, "patch_size": 8}


def load(model=None, names=(), **options):
    return load_model("m", ModelSpec(model=model, **options), ClassTexts(names))


def layer(width, **options):
    return seeded(lambda: nn.Linear(width, 3, **options))


def saved(network):
    """Save a transformers network with a processor, and return what that makes of the images."""
    network.eval().save_pretrained("net")
    processor = transformers.ViTImageProcessor(size=16, image_mean=[0.1, 0.2, 0.3])
    processor.save_pretrained("net")
    return processor(images=PICTURES, return_tensors="pt")["pixel_values"]


@pytest.mark.parametrize("kind", ["Dinov2", "Dinov2WithRegisters", "ViT"])
def test_a_probe_gives_the_logits_of_transformers_own_classifier(kind):
    config = getattr(transformers, f"{kind}Config")(**VISION, num_labels=3, initializer_range=0.5)
    whole = getattr(transformers, f"{kind}ForImageClassification")(config).eval()
    inputs = saved(whole.base_model)
    save_file(whole.classifier.state_dict(), "probe.safetensors")
    for backbone in ("net", transformers.AutoModel.from_pretrained("net")):
        output = "cls" if kind == "ViT" and backbone != "net" else None  # it got a random pooler
        model = load(backbone, head="probe.safetensors", output=output)
        assert torch.allclose(model(IMAGES), whole(inputs).logits, atol=1e-3)


def test_the_features_that_a_probe_reads_are_named_and_can_be_chosen():
    network = transformers.ViTModel(transformers.ViTConfig(**VISION, initializer_range=0.5))
    output, head = network.eval()(saved(network)), layer(16)
    tokens = output.last_hidden_state
    features = {None: output.pooler_output, "cls": tokens[:, 0], "mean": tokens[:, 1:].mean(1)}
    loaded = {name: load("net", head=head, output=name) for name in features}
    for name, model in loaded.items():
        assert torch.allclose(model(IMAGES), head(features[name]), atol=1e-3)
    assert (
        "'pooler_output'. If it was trained on 'cls' or 'mean'" in loaded[None].checkpoint.notes[0]
    )
    assert len({model.fingerprint() for model in loaded.values()}) == 3
    with pytest.raises(BrittleError, match=r"takes 80 features.*cls \(16\).*cls\+mean \(32\)"):
        load("net", head=layer(80))


@pytest.mark.parametrize("classes", [0, 5])
def test_a_probe_replaces_a_timm_networks_classifier(classes):
    network = timm.create_model("test_resnet", num_classes=classes).eval()
    head, images = layer(network.num_features), pixels(2, side=160)
    expected = head(network.forward_head(network.forward_features(images), pre_logits=True))
    save_for_hf(network, "net", safe_serialization=True)
    torch.save({"teacher": network.state_dict()}, "w.pth")
    for given in (
        {"model": network},
        {"model": "net"},
        {"architecture": "test_resnet", "weights": "w.pth"},
    ):
        assert torch.allclose(load(**given, head=head, mean=0, std=1)(images), expected, atol=1e-5)
    assert network.num_classes == classes


def test_a_probe_on_torchvision_weights_that_end_in_a_projector():
    network = torchvision.models.shufflenet_v2_x0_5().eval()
    network.fc = nn.Sequential(nn.Linear(1024, 8), nn.ReLU(), nn.Linear(8, 8))
    torch.save(network.state_dict(), "w.pth")
    network.fc = layer(1024)
    options = {"architecture": "torchvision/shufflenet_v2_x0_5", "weights": "w.pth"}
    assert torch.equal(load(**options, head=network.fc, mean=0, std=1)(IMAGES), network(IMAGES))


def test_a_probe_is_attacked_through_its_backbone_and_found_beside_its_settings_file():
    whole, folder = convnet()[:-1], Path("project")
    folder.mkdir()
    probe = {f"module.linear.{name}": value for name, value in whole[-1].state_dict().items()}
    torch.save({"state_dict": probe, "epoch": 3}, folder / "probe.pth")
    (folder / "run.toml").write_text('[models.m]\nhead = "probe.pth"')
    results = run({"m": whole[:-1]}, labelled(whole), config=folder / "run.toml", eps=0.02)
    expected = run({"m": whole}, labelled(whole), eps=0.02).records
    assert results.records.prediction.equals(expected.prediction) and not expected.correct.all()


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (lambda: nn.Sequential(nn.Linear(72, 72), nn.ReLU(), layer(72)), "more than one linear"),
        (lambda: nn.Sequential(nn.BatchNorm1d(72, affine=False), layer(72)), "running_mean"),
        (lambda: nn.BatchNorm1d(72), "no linear layer's 'weight'"),
        (lambda: layer(70), r"takes 70 features, but its backbone returns \(2, 72\)"),
    ],
)
def test_a_head_that_is_not_this_backbones_linear_probe_is_refused(head, message):
    torch.save(head().state_dict(), "probe.pth")
    with pytest.raises(BrittleError, match=message):
        load(convnet()[:-2], head="probe.pth")(pixels(2))


def test_one_of_several_probes_is_picked():
    probes = nn.ModuleDict({"slow": nn.Linear(72, 3), "fast": layer(72, bias=False)})
    torch.save(probes.state_dict(), "probe.pth")
    model = load(backbone := convnet()[:-2], head="probe.pth", weights_key="fast")
    assert torch.equal(model(pixels(2)), probes["fast"](backbone(pixels(2))))


WORDS = "<pad> <unk> <start> <end> . a photo of the dark sea lion red green blue tench crane bird"


def image_and_text(kind):
    """Save a small CLIP or SigLIP, and return a function that gives its own output for texts."""
    vocabulary = {word: index for index, word in enumerate(WORDS.split())}
    reader = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    reader.pre_tokenizer = pre_tokenizers.Whitespace()
    reader.post_processor = processors.TemplateProcessing(
        "<start> $A <end>", special_tokens=[("<start>", 2), ("<end>", 3)]
    )
    given = ["input_ids", "attention_mask"] if kind == "CLIP" else ["input_ids"]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=reader, pad_token="<pad>", model_input_names=given
    )
    tokenizer.save_pretrained("net")
    text = TOWER | {"intermediate_size": 16, "vocab_size": len(vocabulary)}
    text |= {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    config = getattr(transformers, f"{kind}Config")(text_config=text, vision_config=VISION)
    network = seeded(lambda: getattr(transformers, f"{kind}Model")(config))
    network.logit_scale.data.fill_(3)
    if kind == "Siglip":
        network.logit_bias.data.fill_(-7)
    inputs = saved(network)
    padding = {"padding": True} if kind == "CLIP" else {"padding": "max_length", "max_length": 64}
    return lambda *texts: network(
        pixel_values=inputs, **tokenizer(list(texts), return_tensors="pt", **padding)
    )


@pytest.mark.parametrize("kind", ["CLIP", "Siglip"])
def test_zero_shot_gives_transformers_own_logits(kind):
    own = image_and_text(kind)
    stop = "." if kind == "CLIP" else ""  # SigLIP was trained without punctuation
    expected = own(*(f"a photo of a {name}{stop}" for name in ("red", "sea lion", "tench")))
    for prompts in (True, "a photo of a {}.", ["a photo of a {name}."]):
        model = load("net", ("red", "sea_lion", "n01440764"), prompts=prompts)
        assert torch.allclose(model(IMAGES), expected.logits_per_image, atol=1e-3)
    assert not any("text_" in name for name in model.state_dict())


def test_siglip_reads_lower_case_whatever_its_tokenizer_does():
    expected = image_and_text("Siglip")("a red", "a sea lion").logits_per_image
    model = load("net", ("Red", "Sea Lion"), prompts="A {}!")
    assert torch.allclose(model(IMAGES), expected, atol=1e-3)


def test_several_prompts_are_averaged_as_unit_vectors():
    own = image_and_text("CLIP")
    first, second = own("a red", "a blue"), own("the dark red .", "the dark blue .")
    texts = normalize(first.text_embeds + second.text_embeds)
    expected = torch.e**3 * first.image_embeds @ texts.T
    model = load("net", ("0", "1"), prompts=["a {}", "the dark {} ."], classes=["red", "blue"])
    assert torch.allclose(model(IMAGES), expected, atol=1e-3)


def test_a_probe_on_clip_reads_its_image_features():
    image_and_text("CLIP")
    network, head = transformers.CLIPModel.from_pretrained("net"), layer(512)
    features = network.visual_projection(network.vision_model(saved(network)).pooler_output)
    assert torch.allclose(load("net", head=head)(IMAGES), head(features), atol=1e-3)


def test_a_run_takes_the_datas_class_names_and_encodes_them_once(monkeypatch):
    image_and_text("CLIP")
    colour_folders(Path("val"), 2)
    encode, calls = transformers.CLIPModel.get_text_features, []

    def counted(network, **tokens):
        calls.append(len(tokens["input_ids"]))
        return encode(network, **tokens)

    monkeypatch.setattr(transformers.CLIPModel, "get_text_features", counted)
    both = {"a": {"model": "net", "prompts": "a {}"}, "b": {"model": "net", "prompts": "the {}"}}
    results = run(both, "val", "fgsm", eps=0.5, allow_chance=True, out="run")
    assert calls == [3, 3]
    clean = results.records.query("study == 'clean'")
    assert list(clean.label) == [sorted(COLOURS).index(name.split("/")[0]) for name in clean.image]
    assert not results.records.zero_gradient.any()
    with pytest.raises(BrittleError, match="other weights or options"):
        run({"a": both["b"]}, "val", "clean", allow_chance=True, out="run")


def test_classes_that_prompts_cannot_tell_apart_are_refused():
    image_and_text("CLIP")
    assert load("net", ("n02012849", "n03126707"), prompts=True)(IMAGES).diff().all()  # two cranes
    for names, message in (
        (("0", "1"), "names in words"),
        ((), "none"),
        (("x", "y"), "always tie"),
    ):
        with pytest.raises(BrittleError, match=message):
            load("net", names, prompts=True)
    with pytest.raises(BrittleError, match="'prompts' for CLIP"):
        load("net")
    with pytest.raises(BrittleError, match="needs a CLIP or SigLIP"):
        load(convnet(), ("red", "blue"), prompts=True)
