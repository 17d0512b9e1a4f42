"""The `head` option: a linear probe on a backbone's features."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from brittle.core.errors import BrittleError, some_of
from brittle.models.classifier import Checkpoint
from brittle.models.outputs import describe, logits_in
from brittle.models.weights import TOP, State, by_preference, choice_note, pick
from brittle.models.weights_file import read_weights
from brittle.models.zero_shot import image_features, image_tower, is_image_and_text


class Probe(nn.Module):
    def __init__(self, backbone: nn.Module, head: nn.Linear, output: int | str | None) -> None:
        super().__init__()
        self.backbone, self.head, self.output = backbone, head, output

    def forward(self, inputs: Tensor) -> Any:
        output = self.backbone(inputs)
        features = logits_in(output, self.output)
        if not isinstance(features, Tensor) or features[0].numel() != self.head.in_features:
            raise BrittleError(
                f"Its head takes {self.head.in_features} features, but its backbone returns "
                f"{describe(output)}. Check that they belong together, and its 'output'."
            )
        return self.head(features.flatten(1))


class Pooled(nn.Module):
    """A transformers backbone's features, pooled in each way that probes are trained on."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.joint = is_image_and_text(model)
        self.model = image_tower(model) if self.joint else model.base_model
        self.class_token = any(name.endswith("cls_token") for name, _ in model.named_parameters())
        self.first_patch = 1 + getattr(model.config, "num_register_tokens", 0)

    def forward(self, inputs: Tensor) -> dict[str, Tensor]:
        if self.joint:
            return {"image_features": image_features(self.model, inputs)}
        output, features = self.model(pixel_values=inputs), {}
        if getattr(output, "pooler_output", None) is not None:
            features["pooler_output"] = output.pooler_output.flatten(1)
        if self.class_token and (tokens := output.last_hidden_state).ndim == 3:
            first, mean = tokens[:, 0], tokens[:, self.first_patch :].mean(1)
            features |= {"cls": first, "mean": mean, "cls+mean": torch.cat([first, mean], 1)}
        return features


def add_probe(backbone: Checkpoint, head: Any, key: str | None, output: Any) -> Checkpoint:
    """Put the probe, a file or an nn.Linear, on a network whose own classifier is gone."""
    if isinstance(head, Path):
        state, notes = _read_probe(head, key)
    elif type(head) is nn.Linear:
        state, notes = head.state_dict(), []
    else:
        raise BrittleError(f"Its 'head' is a file or an nn.Linear, not a {type(head).__name__}.")
    classes, width = state["weight"].shape
    layer = nn.Linear(width, classes, bias="bias" in state)
    layer.load_state_dict(state)
    network = backbone.network
    if hasattr(network, "base_model") and hasattr(network, "config"):  # a transformers network
        network = Pooled(network)
        output, note = _choose_features(network, backbone, width, output)
        notes.append(note)
    return replace(
        backbone,
        network=Probe(network, layer, output),
        origin=f"{backbone.origin} with the head {getattr(head, 'name', 'Linear')}",
        classes=None,
        saved_classes=None,
        digest=f"{backbone.digest} {output}",
        notes=[*backbone.notes, *filter(None, notes)],
    )


def _read_probe(path: Path, key: str | None) -> tuple[State, list[str]]:
    file = read_weights(path)
    tensors = file.tensors
    matrices = (name for name, value in tensors.items() if value.ndim == 2)
    places = [name[: -len("weight")] for name in matrices if f".{name}".endswith(".weight")]
    if not places:
        raise BrittleError(f"{path} has no linear layer's 'weight'. {file.describe()}")
    states = {
        place: {
            part: tensors[place + part] for part in ("weight", "bias") if place + part in tensors
        }
        for place in sorted(places, key=by_preference)
    }
    # Layers of other shapes are no rivals: they may be parts of one head.
    first = next(iter(states.values()))["weight"]
    rivals = {
        p: state for p, state in states.items() if key or state["weight"].shape == first.shape
    }
    place = pick(file, rivals, key)
    weight, home = states[place]["weight"], file.homes[f"{place}weight"]
    # Anything as wide as the layer's input or output may be another layer of the same head.
    others = [
        name
        for name, value in tensors.items()
        if name not in (f"{place}weight", f"{place}bias")
        and (file.homes[name] == home or name.removesuffix("weight") in states)
        and (value.ndim > 1 or weight.shape[1] in value.shape or name.endswith("bias"))
        and (file.homes[name] == home or value.shape != weight.shape)
    ]
    if others and (place[:-1] or TOP) != key:
        raise BrittleError(
            f"{path} holds more than one linear layer: beside {place}weight are "
            f"{some_of(others, 4)}. If one layer is the whole head, name it as 'weights_key'. "
            "Otherwise give the whole model as FILE.py:FUNCTION."
        )
    alike = {p: state for p, state in states.items() if state["weight"].shape == weight.shape}
    return states[place], [choice_note(file, alike, place)]


def _choose_features(
    network: Pooled, backbone: Checkpoint, width: int, wanted: Any
) -> tuple[str, str]:
    """Choose the first pooling of the probe's width, and note the others that would fit."""
    shape = (1, backbone.channels or 3, *(backbone.size or (224, 224)))
    with torch.no_grad():
        features = network.eval()(torch.rand(shape).to(next(network.parameters())))
    fitting = [name for name, value in features.items() if value.shape[1] == width]
    if not fitting or wanted not in (None, *fitting):
        choices = ", ".join(f"{name} ({value.shape[1]})" for name, value in features.items())
        raise BrittleError(
            f"Its head takes {width} features{f' from the output {wanted!r}' if wanted else ''}, "
            f"but the backbone gives {choices or 'none that are pooled'}."
        )
    chosen = wanted or fitting[0]
    others = [repr(name) for name in fitting if not torch.equal(features[name], features[chosen])]
    if wanted or not others:
        return chosen, ""
    return chosen, (
        f"Its head reads the backbone's {chosen!r}. If it was trained on {' or '.join(others)}, "
        "give that as 'output' in its options."
    )


def remove_classifier(network: Any) -> tuple[str, ...]:
    """Make a timm or torchvision network return its features, and name the parts that went."""
    before = network.state_dict().keys()
    if hasattr(network, "reset_classifier"):
        network.reset_classifier(0)
    else:
        linear = [name for name, part in network.named_modules() if isinstance(part, nn.Linear)]
        if not linear:
            raise BrittleError("It doesn't end in a linear layer that a 'head' could replace.")
        network.set_submodule(linear[-1], nn.Identity())
    return tuple({name.rpartition(".")[0] + "." for name in before - network.state_dict().keys()})
