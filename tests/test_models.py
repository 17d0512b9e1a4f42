"""Every way to name a model, each checked against its own library's preprocessing."""

import copy
import pickle
from argparse import Namespace
from pathlib import Path

import pytest
import timm
import torch
import torchvision
import transformers
from safetensors.torch import save_file
from timm.models._hub import save_for_hf
from torch import nn
from torchvision.transforms import functional
from toys import Wrapped, by_image, convnet, exact_distances, labelled, linear, pixels, run, seeded

from brittle import BrittleError
from brittle.config.models import ModelSpec
from brittle.models import load_model

IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def load(model=None, **options):
    return load_model("m", ModelSpec(model=model, **options))


def tiny_vit():
    config = transformers.ViTConfig(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16,
        image_size=16, patch_size=8, id2label={0: "cat", 1: "dog", 2: "fox"}, initializer_range=0.5,
    )  # fmt: skip
    return transformers.ViTForImageClassification(config).eval()


@pytest.mark.parametrize(
    "build",
    [
        lambda: transformers.ViTImageProcessor(
            size=16, image_mean=[0.1, 0.2, 0.3], image_std=[0.3, 0.2, 0.4]
        ),
        lambda: transformers.ViTImageProcessor(size=16, do_normalize=False),
        lambda: transformers.MobileViTImageProcessor(
            size=16, crop_size=16
        ),  # reverses the channels
        lambda: transformers.EfficientNetImageProcessor(
            size=16, rescale_offset=True
        ),  # normalises twice
    ],
)
def test_a_transformers_folder_is_normalised_as_its_processor_does(build):
    network, processor = tiny_vit(), build()
    network.save_pretrained("vit")
    processor.save_pretrained("vit")
    image = functional.to_pil_image(pixels(1, side=16)[0])
    expected = network(**processor(images=image, return_tensors="pt")).logits
    model = load("vit")
    assert torch.allclose(model(functional.to_tensor(image)[None]), expected, atol=1e-3)
    assert (model.checkpoint.size, model.checkpoint.classes) == ((16, 16), ("cat", "dog", "fox"))


def test_a_transformers_folder_without_a_processor_needs_mean_and_std():
    tiny_vit().save_pretrained("vit")
    with pytest.raises(BrittleError, match="normalisation is unknown"):
        load("vit")
    assert load("vit", mean=0.5, std=0.25).checkpoint.std == (0.25,)


def test_a_checkpoint_without_a_head_is_refused():
    tiny_vit().vit.save_pretrained("backbone")
    with pytest.raises(BrittleError, match=r"no weights for classifier\.bias"):
        load("backbone")


def timm_folder(name="net"):
    overlay = {"mean": (0.1, 0.2, 0.3), "std": (0.5, 0.4, 0.3), "input_size": (3, 32, 32)}
    network = timm.create_model("test_resnet", num_classes=3, pretrained_cfg_overlay=overlay).eval()
    save_for_hf(network, name, {"label_names": ["a", "b", "c"]}, safe_serialization=True)
    return network, overlay


def test_a_timm_folder_and_a_timm_module_use_their_own_metadata():
    network, overlay = timm_folder()
    images = pixels(2, side=32)
    expected = network(functional.normalize(images, overlay["mean"], overlay["std"]))
    assert torch.allclose(load("net")(images), expected, atol=1e-5)
    assert torch.allclose(load(network)(images), expected, atol=1e-5)
    assert load("net").checkpoint.classes == ("a", "b", "c")


def test_a_web_page_in_place_of_weights_is_named():
    timm_folder()
    Path("net/model.safetensors").write_text("<html>Sign in</html>")
    with pytest.raises(BrittleError, match=r"model\.safetensors is cut off"):
        load("net")


def test_torchvision_weights_come_with_their_transform(tmp_path, monkeypatch):
    weights = torchvision.models.SqueezeNet1_1_Weights.DEFAULT
    network = torchvision.models.squeezenet1_1().eval()
    cached = tmp_path / "hub" / "checkpoints" / weights.url.rpartition("/")[2]
    cached.parent.mkdir(parents=True)
    torch.save(network.state_dict(), cached)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    model, images = load("torchvision/squeezenet1_1"), pixels(1, side=224)
    assert torch.allclose(
        model(images), network(functional.normalize(images, *IMAGENET)), atol=1e-5
    )
    assert model.checkpoint.classes[1] == "goldfish"


@pytest.mark.parametrize(
    ("architecture", "build"),
    [
        ("test_resnet", lambda: timm.create_model("test_resnet", num_classes=3)),
        ("torchvision/squeezenet1_1", lambda: torchvision.models.squeezenet1_1(num_classes=3)),
    ],
)
@pytest.mark.parametrize("file", ["w.safetensors", "w.pth"])
def test_an_architecture_with_a_weights_file(architecture, build, file):
    network = build().eval()
    if file.endswith(".pth"):
        torch.save({"epoch": 3, "state_dict": nn.DataParallel(network).state_dict()}, file)
    else:
        save_file(network.state_dict(), file)
    model = load(architecture=architecture, weights=file, mean=0.5, std=0.5, size=32)
    images = pixels(2, side=32)
    assert torch.allclose(model(images), network.cpu()(2 * images - 1), atol=1e-5)


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("executed"),)


def test_a_pickle_is_never_executed():
    Path("w.pth").write_bytes(pickle.dumps(Payload(), protocol=2))
    with pytest.raises(BrittleError, match=r"w\.pth"):
        load(architecture="test_resnet", weights="w.pth")
    assert not Path("executed").exists()


def test_a_file_may_import_its_neighbours(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/width_of_mine.py").write_text("WIDTH = 192")
    (tmp_path / "code/net.py").write_text(
        "from torch import nn\nfrom width_of_mine import WIDTH\n"
        "def make(): return nn.Sequential(nn.Flatten(), nn.Linear(WIDTH, 5))"
    )
    assert load("code/net.py:make")(pixels(2)).shape == (2, 5)
    assert load("code/net.py:make").fingerprint() == load("code/net.py:make").fingerprint()
    with pytest.raises(BrittleError, match="Did you mean 'make'"):
        load("code/net.py:mkae")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda z: (z, "features"),
        lambda z: [z],
        lambda z: {"features": z[:, :1], "logits": z},
        lambda z: {"scores": z},
        lambda z: transformers.modeling_outputs.ImageClassifierOutput(logits=z),
    ],
)
def test_every_kind_of_output_gives_the_same_records(wrap):
    model = linear(3)
    data = labelled(model)
    wrapped = Wrapped(model, lambda inner, images: wrap(inner(images)))
    assert run({"m": wrapped}, data).records.equals(run({"m": model}, data).records)


@pytest.mark.parametrize(
    "wrap", [lambda z: z[0], lambda z: z[:1], lambda z: z[..., None], lambda z: {"a": z, "b": z}]
)
def test_any_other_output_is_an_error(wrap):
    with pytest.raises(BrittleError, match="must return batch × class"):
        run(Wrapped(linear(3), lambda inner, images: wrap(inner(images))), labelled(linear(3)))


def test_a_single_logit_is_two_classes():
    model = linear()
    data = labelled(model)
    single = Wrapped(model, lambda inner, images: inner(images).diff(dim=1))
    robust = exact_distances(model, *data, "linf") > 0.005
    assert list(by_image(run(single, data, eps=0.005), "pgd")[0.005]) == list(robust)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_runs_and_is_recorded(dtype):
    model = convnet().to(dtype)
    results = run(model, labelled(copy.deepcopy(model).float()), "clean", out="run")
    assert results.records.correct.all()
    assert f'"stored_precision": "{str(dtype)[6:]}"' in Path("run/run.json").read_text()


@pytest.mark.parametrize("fails", [False, True])
def test_the_callers_module_is_left_as_it_was(fails):
    def forward(inner, images):
        if fails and images.requires_grad and len(images) > 2:
            raise ValueError("out of luck")
        return inner(images)

    model = Wrapped(convnet().double().train(), forward)
    model.inner[0].weight.requires_grad = False
    model.activation = model.inner[3].weight * 2  # as a hook would leave behind
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    if fails:
        with pytest.raises(BrittleError, match="out of luck"):
            run(model, labelled(convnet()))
    else:
        run(model, labelled(convnet()))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(part.training for part in model.inner.modules())
    assert [p.requires_grad for p in model.parameters()][:2] == [False, True]
    assert all(p.grad is None for p in model.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)


def test_models_of_two_sizes_share_the_larger_image_space():
    small = linear()
    large = seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 2)))
    images = pixels(30, side=16)
    models = {"small": {"model": small, "size": 8}, "large": {"model": large, "size": 16}}
    results = run(models, images, eps=0.02)
    clean = by_image(results, "clean", "prediction", "small").iloc[:, 0]
    assert list(clean) == small(functional.resize(images, [8, 8])).argmax(1).tolist()
    assert not by_image(results, "pgd", model="small").all(axis=None)  # the gradient got through


def test_own_convolutional_weights_are_not_resized_to_the_stock_size():
    network = timm.create_model("test_resnet", num_classes=3).eval()
    images = pixels(2, side=32)
    assert torch.allclose(load(network, mean=0, std=1)(images), network(images), atol=1e-5)
    assert load(timm.create_model("test_vit")).checkpoint.size == (160, 160)


def test_a_timm_backbone_is_refused():
    with pytest.raises(BrittleError, match="no classification head"):
        load(timm.create_model("test_resnet", num_classes=0))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_module_gives_the_same_verdicts():
    model = convnet()
    data = labelled(model)
    scripted, plain = (run({"m": m}, data).records for m in (torch.jit.script(model), model))
    assert scripted.correct.equals(plain.correct)


def test_a_one_channel_model_gets_grey():
    images = pixels(2)
    grey = load(nn.Flatten(), channels=1)(images)
    assert torch.allclose(grey, functional.rgb_to_grayscale(images).flatten(1), atol=1e-3)


@pytest.mark.parametrize("prefix", ["", "model.", "module._orig_mod."])
def test_a_vit_of_another_size_loads_from_a_training_checkpoint(prefix):
    vit = seeded(lambda: timm.create_model("test_vit", num_classes=3, img_size=32), 3).eval()
    state = {prefix + key: value for key, value in vit.state_dict().items()}
    torch.save({"epoch": 3, "args": Namespace(lr=0.1), "state_dict": state}, "best.pth.tar")
    options = {"architecture": "test_vit", "weights": "best.pth.tar", "size": 32}
    loaded = load_model("m", ModelSpec(**options, mean=0, std=1))
    assert torch.equal(loaded(images := pixels(2, side=32)), vit(images))


def test_arguments_reach_a_timm_folder_and_no_other_model():
    network, overlay = timm_folder()
    network.global_pool = timm.layers.SelectAdaptivePool2d(pool_type="max", flatten=True)
    images = pixels(2, side=32)
    expected = network(functional.normalize(images, overlay["mean"], overlay["std"]))
    assert torch.allclose(
        load("net", arguments={"global_pool": "max"})(images), expected, atol=1e-5
    )
    with pytest.raises(BrittleError, match="a network that timm builds"):
        load(linear(), arguments={"global_pool": "max"})


def test_a_mistyped_folder_is_not_asked_of_the_hub(monkeypatch):
    monkeypatch.setattr("brittle.models.hub.hf_hub_download", None)
    Path("checkpoints/vit").mkdir(parents=True)
    with pytest.raises(BrittleError, match=r"has no vitt\. Did you mean 'checkpoints/vit'"):
        load("checkpoints/vitt")


def test_a_surrogate_may_be_another_model_of_the_run():
    data = labelled(net := linear())
    box = {"model": lambda images: net(images).numpy(), "surrogate": "float"}
    results = run({"float": net, "box": box}, data, "fgsm", eps=0.005)
    robust = exact_distances(net, *data, "linf") > 0.005
    assert list(by_image(results, "fgsm", model="box")[0.005]) == list(robust)
