"""The `prompts` option: a classifier made of a CLIP or SigLIP checkpoint and class names."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from brittle.config.models import PLACEHOLDER
from brittle.core import imagenet
from brittle.core.errors import BrittleError, some_of
from brittle.models.classifier import Checkpoint

# SigLIP reads the last position, so its texts must be padded as in training.
PADDING = {"clip": "longest", "siglip": "max_length"}
TEXT_BATCH = 256


@dataclass
class ClassTexts:
    """The data's class names, and each model's embeddings, kept while models come and go."""

    names: tuple[str, ...] = ()
    embeddings: dict[str, Tensor] = field(default_factory=dict)


class ZeroShot(nn.Module):
    texts: Tensor

    def __init__(self, model: Any, texts: Tensor) -> None:
        super().__init__()
        self.model = image_tower(model)
        # Not in the fingerprint, since their last bits depend on the machine.
        self.register_buffer("texts", texts, persistent=False)

    def forward(self, inputs: Tensor) -> Any:
        cosines = functional.normalize(image_features(self.model, inputs)) @ self.texts.T
        return cosines * self.model.logit_scale.exp() + getattr(self.model, "logit_bias", 0)


def is_image_and_text(model: Any) -> bool:
    kind = getattr(getattr(model, "config", None), "model_type", None)
    return kind in PADDING and hasattr(model, "text_model")


def image_tower(model: Any) -> Any:
    """Drop the parts that read text."""
    for name in _text_parts(model):
        delattr(model, name)
    return model


def image_features(model: Any, inputs: Tensor) -> Tensor:
    return _embedding(model.get_image_features(pixel_values=inputs))


def add_prompts(
    name: str, backbone: Checkpoint, prompts: Sequence[str], names: Sequence[str], kept: ClassTexts
) -> Checkpoint:
    if not is_image_and_text(model := backbone.network):
        raise BrittleError(
            "'prompts' needs a CLIP or SigLIP checkpoint in transformers' format, with its text "
            f"model, but this is a {type(model).__name__}."
        )
    if len(names) < 2 or all(re.fullmatch(r"-?\d+", each) for each in names):
        raise BrittleError(
            "'prompts' needs two or more class names in words, but has "
            f"{some_of(names, 4) or 'none'}. List them as 'classes' in its options, in the order "
            "of the labels' numbers."
        )
    texts = [[word.join(PLACEHOLDER.split(each)) for each in prompts] for word in _words(names)]
    if name not in kept.embeddings:
        kept.embeddings[name] = _encode(model, texts, names)
    more = f" and {len(prompts) - 1} more" if len(prompts) > 1 else ""
    return replace(
        backbone,
        network=ZeroShot(model, kept.embeddings[name]),
        origin=f"{backbone.origin}, zero-shot with {texts[0][0]!r}{more}",
        classes=tuple(names),
        digest=repr(texts),
    )


def _words(names: Sequence[str]) -> list[str]:
    """Each class as a prompt says it: a synset by its name, or its definition if two share one."""
    from timm.data.imagenet_info import ImageNetInfo

    known = dict(zip(imagenet.synsets(), imagenet.names(), strict=True))
    short = [known[n[:9]].split(",")[0] if n[:9] in known else n.replace("_", " ") for n in names]
    counts, table = Counter(word.casefold() for word in short), ImageNetInfo("imagenet-1k")
    return [
        table.label_name_to_description(name[:9], detailed=True)
        if name[:9] in known and counts[word.casefold()] > 1
        else word
        for name, word in zip(names, short, strict=True)
    ]


@torch.no_grad()
def _encode(model: Any, texts: list[list[str]], names: Sequence[str]) -> Tensor:
    """Each class's unit vector: the mean of its prompts' unit vectors, as in CLIP's paper."""
    from brittle.models.hub import load_tokenizer

    flat = [text for of_class in texts for text in of_class]
    if model.config.model_type == "siglip":  # as in training; SigLIP 2's tokenizer doesn't do it
        unmarked = (text.translate(str.maketrans("", "", string.punctuation)) for text in flat)
        flat = [" ".join(text.lower().split()) for text in unmarked]
    tokens = load_tokenizer(str(model.name_or_path))(
        flat,
        padding=PADDING[model.config.model_type],
        max_length=model.config.text_config.max_position_embeddings,
        truncation=True,
        return_tensors="pt",
    )
    seen: dict[tuple[int, ...], int] = {}
    for index, ids in enumerate(tokens["input_ids"].view(len(texts), -1).tolist()):
        if (first := seen.setdefault(tuple(ids), index)) != index:
            raise BrittleError(
                f"Its tokenizer reads the classes {names[first]!r} and {names[index]!r} alike, so "
                "they would always tie. Check the tokenizer's files, or name the 'classes' apart."
            )
    for part in _text_parts(model):
        getattr(model, part).float().eval()
    inputs = {key: tokens[key] for key in ("input_ids", "attention_mask") if key in tokens}
    batches = (
        {key: value[start : start + TEXT_BATCH].to(model.device) for key, value in inputs.items()}
        for start in range(0, len(tokens["input_ids"]), TEXT_BATCH)
    )
    vectors = torch.cat([_embedding(model.get_text_features(**batch)) for batch in batches])
    by_class = functional.normalize(vectors).view(len(texts), len(texts[0]), -1)
    return functional.normalize(by_class.mean(1)).cpu()


def _text_parts(model: nn.Module) -> list[str]:
    return [name for name, _ in model.named_children() if name.startswith("text_")]


def _embedding(output: Any) -> Tensor:
    """transformers 4 returns the tensor itself, and transformers 5 an output that holds it."""
    embedding: Tensor = getattr(output, "pooler_output", output)
    return embedding
