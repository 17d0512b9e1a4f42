"""Maps the data's labels to a model's outputs: by synset, by name or by number."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from brittle.config.models import ClassOrder
from brittle.core import imagenet
from brittle.core.errors import BrittleError, did_you_mean, some_of
from brittle.data.source import Label, Source

SYNSET = re.compile(r"n\d{8}(?![^\W_])", re.IGNORECASE)  # alone, or as in n01440764_tench
NUMBER = re.compile(r"-?\d+")
AGREEING = 0.9  # the share of names in the same place that shows two lists to have one order


@dataclass(frozen=True)
class LabelMap:
    outputs: dict[Label, int]
    method: str
    class_names: tuple[str, ...]
    assumed: bool = False  # nothing says that the model's outputs are in this order

    @property
    def used(self) -> list[int]:
        return sorted(set(self.outputs.values()))

    def restricted(self) -> "LabelMap":
        """The map to a model that has only the outputs that some label goes to."""
        place = {output: index for index, output in enumerate(self.used)}
        outputs = {label: place[output] for label, output in self.outputs.items()}
        return replace(self, outputs=outputs, class_names=tuple(self.class_names[o] for o in place))


def map_labels(source: Source, model: str, outputs: int, classes: Sequence[str] | None) -> LabelMap:
    """Match each label to one of the model's outputs, which `classes` names if they are known."""
    try:
        return _map(source, model, outputs, classes)
    except BrittleError as error:  # the cause may be a file that was not read
        raise BrittleError(" ".join([str(error), *source.notes])) from None


def map_in_order(source: Source, model: str, names: Sequence[str], order: ClassOrder) -> LabelMap:
    """Match the labels to the outputs, which have these `names`, as `class_order` says."""
    labels = _labels(source)
    if order in ("from-0", "from-1"):
        written = {label: source.numbers.get(str(label), label) for label in labels}
        if words := [repr(x) for x in labels if not NUMBER.fullmatch(str(written[x]))]:
            raise BrittleError(f"The class order {order} is for numbers, not {some_of(words, 3)}.")
        first = int(order[-1])
        numbers = _by_number(list(written.values()), model, len(names), first)
        outputs: dict[Label, int] = {label: numbers[written[label]] for label in labels}
        return LabelMap(outputs, f"by number, counting from {first}", tuple(names))
    how = "the order given"
    if isinstance(order, str):
        how = f"{order} order"
        try:
            order = tuple(sorted(source.classes or map(str, labels), key=SORT_KEYS[order]))
        except ValueError:
            raise BrittleError("The class order numeric is for labels that are numbers.") from None
    if len(order) != len(names):
        raise BrittleError(
            f"{model} has {len(names)} outputs, but {how} has {len(order)} classes. Give each "
            "output's label as 'class_order'."
        )
    place = {name: output for output, name in enumerate(order)}
    if unknown := [repr(label) for label in labels if str(label) not in place]:
        raise BrittleError(f"The 'class_order' of {model} lacks {some_of(unknown, 3)}.")
    outputs = {label: place[str(label)] for label in labels}
    return LabelMap(outputs, f"in {how} ({some_of(order, 4)})", order)


def map_like(source: Source, model: str, known: LabelMap, main: Source) -> dict[Label, int]:
    """Match a further set's labels by name, to those of `main` or else to the model's classes.

    `known` is the map of `main`. The order of the set's classes says nothing, as it may lack some.
    """
    exact = {str(label): output for label, output in known.outputs.items()}
    plain = {_plain(label): output for label, output in exact.items()}
    by_number = all(label == str(output) for label, output in exact.items())
    are_names = not any(map(NUMBER.fullmatch, exact))  # so that a bare number is an output
    index, outputs = _NameIndex(known.class_names), dict[Label, int]()
    for label in _labels(source):
        text = str(label)
        if text in exact or _plain(text) in plain:
            outputs[label] = exact.get(text, plain[_plain(text)])
        elif NUMBER.fullmatch(text) and (by_number or (isinstance(label, int) and are_names)):
            outputs[label] = _by_number([label], model, len(known.class_names))[label]
        elif NUMBER.fullmatch(text):
            raise BrittleError(
                f"Its label {text} is no label of {main.name}, such as {next(iter(exact))!r}, so "
                "it isn't plain which class that is. Label both sets alike."
            )
        else:
            outputs[label] = index.only(text, model)
    return outputs


def _labels(source: Source) -> list[str | int]:
    return list(dict.fromkeys(item.label for item in source.items if item.label is not None))


def _natural(name: str) -> list[str | int]:
    """Sort type2 before type10, and ignore case, as timm does."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name.lower())]


SORT_KEYS: dict[str, Any] = {"text": str, "natural": _natural, "numeric": float}


def _map(source: Source, model: str, outputs: int, classes: Sequence[str] | None) -> LabelMap:
    labels = _labels(source)
    presumed = classes is None and outputs == 1000
    names = tuple(classes or (imagenet.names() if presumed else map(str, range(outputs))))
    if not labels:
        return LabelMap({}, "to its own clean predictions, since the data has none", names)

    index = _NameIndex(names)
    texts = [label for label in labels if isinstance(label, str)]
    all_named = classes is not None and len(texts) == len(labels) and all(map(index.find, texts))
    words = [str(label) for label in labels if not NUMBER.fullmatch(str(label))]
    # A dataset's folders 0, 1, 10, 2 are its classes 0 to 3, and its model was trained on those.
    numbered = source.kind == "dataset" or bool(source.numbers)
    # Folders such as 0, 90, 180 and 270 can't be the numbers of four outputs.
    if source.kind == "class folders" and not words:
        numbered = not all(0 <= int(label) < outputs for label in labels)
    own_numbers = numbered and classes is None and len(source.classes) == outputs
    # Numbers with gaps were chosen to be some model's outputs.
    if classes is None and set(source.numbers.values()) != set(range(len(source.numbers))):
        numbers = _by_number([source.numbers.get(str(x), x) for x in labels], model, outputs)
        own: dict[Label, int] = {x: numbers[source.numbers.get(str(x), x)] for x in labels}
        return LabelMap(own, "by the data's own class_to_idx", names)
    if not (all_named or words or own_numbers):
        return LabelMap(_by_number(labels, model, outputs), "by number", names, classes is None)
    if _has_stale_names(source, labels, index):
        stale: dict[Label, int] = {label: source.numbers[str(label)] for label in labels}
        return LabelMap(stale, "by number, since the data names other classes", names)
    if classes is None and 0 < 2 * len(words) < len(labels):
        raise BrittleError(
            f"Most labels are numbers, but not {some_of([repr(word) for word in words], 3)}. "
            f"Mend those, or list the 'classes' of {model} in its options."
        )

    if classes is None and not (presumed and all(map(index.find, texts))):
        if len(source.classes) == outputs:
            place = {name: output for output, name in enumerate(source.classes)}
            order: dict[Label, int] = {label: place[str(label)] for label in labels}
            method = f"by the data's own order ({some_of(source.classes, 4)})"
            return LabelMap(order, method, source.classes, assumed=True)
        if not presumed:
            raise BrittleError(
                f"The data has {len(labels)} named classes ({some_of(texts, 4)}), but {model} has "
                f"{outputs} outputs and doesn't name them. List them as 'classes' in its options."
            )
    if source.goes_by_number and not all_named and _only_renamed(source, index):
        renamed: dict[Label, int] = {label: source.numbers[str(label)] for label in labels}
        return LabelMap(renamed, "by number, since the data has other names for them", names)
    placed = _placed(source, index)
    mapped: dict[Label, int] = {
        label: placed[label] if label in placed else index.only(str(label), model)
        for label in labels
    }
    method = "by synset" if all(map(SYNSET.match, texts)) else "by name"
    return LabelMap(mapped, method + (", in ImageNet's standard order" if presumed else ""), names)


def _has_stale_names(source: Source, labels: Sequence[str | int], index: "_NameIndex") -> bool:
    """Whether the data names more classes than the model has, but its numbers all fit the model."""
    outputs = len(index.names)
    fit = all(source.numbers.get(str(label), outputs) < outputs for label in labels)
    return fit and len(source.numbers) > outputs and not any(index.find(str(x)) for x in labels)


def _only_renamed(source: Source, index: "_NameIndex") -> bool:
    """Whether the data has as many classes as the model, and no name at another output."""
    found = ((number, index.find(name)) for name, number in source.numbers.items())
    agrees = all(number in outputs or not outputs for number, outputs in found)
    return agrees and len(source.numbers) == len(index.names)


def _placed(source: Source, index: "_NameIndex") -> dict[Label, int]:
    """Settle odd names, such as ImageNet's two cranes, by number if nearly all numbers agree."""
    found = {name: index.find(name) for name in source.numbers}
    agreeing = sum(number in found[name] for name, number in source.numbers.items())
    if len(found) != len(index.names) or agreeing < AGREEING * len(found):
        return {}
    taken = {outputs[0] for outputs in found.values() if len(outputs) == 1}
    return {
        name: number
        for name, number in source.numbers.items()
        if number in found[name] or not (found[name] or number in taken)
    }


def _by_number(
    labels: Sequence[str | int], model: str, outputs: int, first: int = 0
) -> dict[Label, int]:
    low, high = min(map(int, labels)), max(map(int, labels))
    if low < first or high >= outputs + first:
        fix = "Is it the right model?"
        if first:
            fix = "They can't count from 1."
        elif low > 0 and high == outputs:
            fix = "If they count from 1, pass --class-order from-1."
        elif len(labels) == outputs:
            fix = "If they are names, pass --class-order numeric, or text if it was trained so."
        raise BrittleError(
            f"The labels run from {low} to {high}, but {model} has outputs 0 to {outputs - 1}. "
            + fix
        )
    return {label: int(label) - first for label in labels}


def _plain(name: str) -> str:
    return " ".join(re.split(r"[\s_-]+", unicodedata.normalize("NFKC", name).casefold())).strip()


class _NameIndex:
    """A model's outputs under every name that they go by, the closest kind of match first."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.exact: defaultdict[str, list[int]] = defaultdict(list)
        self.whole: defaultdict[str, list[int]] = defaultdict(list)
        self.synonym: defaultdict[str, list[int]] = defaultdict(list)
        self.synset = dict(zip(imagenet.synsets(), imagenet.names(), strict=True))
        standard = (
            _plain(name.split(",")[0]) in (synset, _plain(usual.split(",")[0]))
            for name, (synset, usual) in zip(names, self.synset.items(), strict=False)
        )
        is_imagenet = len(names) == 1000 and sum(standard) > 900
        for output, name in enumerate(names):
            aliases = name.split(",")
            if is_imagenet:
                self.exact[imagenet.synsets()[output]].append(output)
                aliases += imagenet.names()[output].split(",")
            if name not in self.exact or output not in self.exact[name]:
                self.exact[name].append(output)
            self.whole[_plain(name)].append(output)
            for alias in {_plain(alias) for alias in aliases}:
                self.synonym[alias].append(output)

    def find(self, label: str) -> list[int]:
        found = self.exact.get(label) or self.whole.get(_plain(label))
        if not found and (match := SYNSET.match(label)):
            synset = match[0].lower()
            name = self.synset.get(synset, "")
            meanings = (self.find(alias) for alias in (name, *name.split(",")) if alias)
            return self.exact.get(synset) or next(filter(None, meanings), [])
        return found or self.synonym.get(_plain(label), [])

    def only(self, label: str, model: str) -> int:
        found = self.find(label)
        if not found:
            hint = did_you_mean(_plain(label), self.synonym)
            raise BrittleError(
                f"The label {label!r} is not a class of {model}."
                + (hint or f" Its classes are: {some_of(self.names, 6, '; ')}.")
                + " Rename the label, or list the model's 'classes' in its options."
            )
        if len(found) > 1:
            choices = " or ".join(f"{output} ({self.names[output]})" for output in found)
            raise BrittleError(
                f"The label {label!r} could be output {choices} of {model}. "
                "Use the class's synset or its whole name, or label by number."
            )
        return found[0]
