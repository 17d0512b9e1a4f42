"""Lists the other usual ways to read a model's pixels and labels, where nobody has stated one."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from typing import Any, NamedTuple

from brittle.config.models import ORDERS
from brittle.core.errors import BrittleError
from brittle.core.resizing import Resize
from brittle.data.labels import map_in_order
from brittle.data.pixels import PHOTO_CROP, ImageSpace
from brittle.data.source import Item, Label
from brittle.data.stream import Survey
from brittle.runner.preflight.classes import class_order
from brittle.runner.preflight.space import SQUASHED, USUAL_SHAPE, are_photographs, stated_settings
from brittle.studies.context import RunContext
from brittle.studies.task import LoadedModel

TRIAL_IMAGES = 100
SMALL_SIDES = (32, 64, 128)
LARGEST_SIDE = 512  # that is tried because all the images have it
LISTED_CLASSES = 20  # at most, in a message
LEVEL = 0.00392157  # 1/255
ANY_CHANNELS = {
    "pixels from 0 to 1": ((0.0,), (1.0,)),
    "pixels from −1 to 1": ((0.5,), (0.5,)),
    "pixels from 0 to 255": ((0.0,), (LEVEL,)),
}
COLOUR = {
    "ImageNet's normalisation": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "Caffe's normalisation": ((0.485, 0.458, 0.408), (LEVEL,)),
}
GREY = {
    "ImageNet's normalisation": ((0.449,), (0.226,)),
    "MNIST's normalisation": ((0.1307,), (0.3081,)),
}
DECODINGS = {
    "exif": {"ignore": "the EXIF orientation ignored"},
    "alpha": {"drop": "the alpha channel dropped", "black": "transparent pixels made black"},
}


class Inputs(NamedTuple):
    """How a model turns pixels into its network's input."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool


@dataclass(frozen=True)
class Reading:
    """One change to the set-up. What it leaves as None stays as it is."""

    what: str  # in words that follow "with"
    choose: str  # how to ask for it
    keep: str  # how to state the present reading instead
    inputs: Inputs | None = None
    space: ImageSpace | None = None
    outputs: Mapping[Label, int] | None = None
    changes: Sequence[Item] = ()  # the images that it is tried on, if not the first ones


def _options(**options: Any) -> str:
    listed = [
        f"'{key}' = {json.dumps(value, ensure_ascii=False)}" for key, value in options.items()
    ]
    return f"give {', '.join(listed)} in its options"


def normalisations(loaded: LoadedModel, context: RunContext) -> Iterator[Reading]:
    """Each usual mean and std, with the colours in either order."""
    known, spec = loaded.module.checkpoint, context.settings.models[loaded.module.name]
    now = Inputs(known.mean, known.std, known.bgr)
    channels = context.reader.space.shape[0]
    is_grey = (known.channels or max(channels, len(now.mean))) == 1
    scales: dict[str, Any] = {"": now[:2]}
    if "mean" not in known.stated:
        usual = ANY_CHANNELS | (GREY if is_grey else COLOUR)
        scales |= {name: scale for name, scale in usual.items() if _thrice(scale) != _thrice(now)}
    may_flip = not (is_grey or channels == 1 or "layout" in known.stated)

    def options(inputs: Inputs, scaled: bool, flipped: bool) -> str:
        given: dict[str, Any] = {"mean": inputs.mean, "std": inputs.std} if scaled else {}
        if flipped:
            given["layout"] = ",".join([*(spec.layout or ()), "bgr" if inputs.bgr else "rgb"])
        return _options(**given)

    for flipped, name in product((False, True) if may_flip else (False,), scales):
        other = Inputs(scales[name][0], scales[name][1], now.bgr != flipped)
        order = f"the colours in {'BGR' if other.bgr else 'RGB'} order" if flipped else ""
        if what := " and ".join(filter(None, [name, order])):
            choose, keep = (options(each, bool(name), flipped) for each in (other, now))
            yield Reading(what, choose, keep, inputs=other)


def _thrice(scale: Sequence[Any]) -> list[tuple[float, ...]]:
    return [(3 * numbers)[:3] for numbers in scale[:2]]


def sizes(loaded: LoadedModel, context: RunContext, found: Survey) -> Iterator[Reading]:
    """The architecture's usual size, the images' own, and for photographs the usual small ones."""
    known, source, space = loaded.module.checkpoint, context.reader.source, context.reader.space
    if known.size or source.size or "size" in stated_settings(context):
        return
    now, own = space.shape[1:], found.sizes_under(space.decoding)
    others = [known.usual_size or USUAL_SHAPE[1:]]
    others += [size for size in own if len(own) == 1 and max(size) <= LARGEST_SIDE]
    others += [(side, side) for side in SMALL_SIDES if not source.shape and side**2 < prod(now)]

    def setting(size: tuple[int, int]) -> str:
        text = "x".join(map(str, dict.fromkeys(size)))
        return f"pass --size {text}" if len(context.settings.models) == 1 else _options(size=text)

    for size in dict.fromkeys(others):
        if size != now:
            resize = Resize() if own == {size} else space.resize  # it is left alone, or not
            other = replace(space, shape=(space.shape[0], *size), resize=resize)
            what = f"images of {size[0]} × {size[1]}"
            yield Reading(what, setting(size), setting(now), space=other)


def crops(loaded: LoadedModel, context: RunContext, found: Survey) -> Iterator[Reading]:
    space, stated = context.reader.space, {*loaded.module.checkpoint.stated}
    own, (height, width) = found.sizes_under(space.decoding), space.shape[1:]
    is_resized = space.resize.always or own != {(height, width)}
    if "crop" in stated.union(stated_settings(context)) or not is_resized:
        return
    if not are_photographs(context.reader.source, context.settings):
        return
    was_squashed = space.resize.fit == "squash"
    keep = f"pass --crop {space.crop:g}" + (" --squash" if was_squashed else "")
    plain = Resize(fit="short_side" if height == width else "cover")
    for crop, what in ((1.0, "no margin cropped"), (PHOTO_CROP, "a crop to the central 87.5%")):
        if was_squashed or crop != space.crop:
            other = replace(space, crop=crop, resize=plain)
            yield Reading(what, f"pass --crop {crop:g}", keep, space=other)
    if not was_squashed and any(h * width != w * height for h, w in own):
        other = replace(space, crop=1.0, resize=SQUASHED)
        yield Reading("the images squashed, and not cropped", "pass --squash", keep, space=other)


def decodings(context: RunContext, found: Survey) -> Iterator[Reading]:
    """Each is tried on the first images that it changes, wherever they are in the run."""
    space, stated = context.reader.space, stated_settings(context)
    for key, values in DECODINGS.items():
        changed = found.changed_by[key] | context.reader.surveyed.changed_by[key]
        items = [item for item in context.items if item.id in changed][:TRIAL_IMAGES]
        keep = f"pass --{key} {getattr(space.decoding, key)}"
        for value, what in values.items() if items and key not in stated else ():
            other = replace(space, decoding=space.decoding.model_copy(update={key: value}))
            yield Reading(what, f"pass --{key} {value}", keep, space=other, changes=items)


def orders(loaded: LoadedModel, context: RunContext) -> Iterator[Reading]:
    """Each usual order that gives the labels other outputs than they have."""
    name, labels = loaded.module.name, context.models[loaded.module.name].labels
    fitting = _fitting_orders(loaded, context)
    # A model that names its outputs leaves open only where the data's numbers start.
    is_numbered = fitting.get("from-0") == labels.outputs and not context.reader.source.numbers
    if class_order(name, context) or not (labels.assumed or is_numbered):
        return
    seen = [labels.outputs]
    for order, outputs in fitting.items():
        if outputs not in seen and (labels.assumed or order == "from-1"):
            seen.append(outputs)
            what = f"its classes in {order} order"
            if order.startswith("from-"):
                what = f"labels that count from {order[-1]}"
            choose, keep = _order_setting(order, context), _present_order(loaded, context)
            yield Reading(what, choose, keep, outputs=outputs)


def swaps(
    loaded: LoadedModel, context: RunContext, answers: Mapping[Item, int | None]
) -> Iterator[Reading]:
    """Each pair of classes whose images mostly go to each other's output."""
    labels = context.models[loaded.module.name].labels
    if not labels.assumed:
        return
    counts = Counter((labels.outputs[item.label], answer) for item, answer in answers.items())
    commonest = {output: answer for (output, answer), _ in reversed(counts.most_common())}
    label_of = {output: str(label) for label, output in labels.outputs.items()}
    for first, second in commonest.items():
        if second is None or first >= second or commonest.get(second) != first:
            continue
        swap = {first: second, second: first}
        choose = "list each output's label as 'class_order' in its options"
        if len(labels.class_names) <= LISTED_CLASSES and not context.settings.restrict_classes:
            places = (swap.get(output, output) for output in range(len(labels.class_names)))
            order = [label_of.get(output, labels.class_names[output]) for output in places]
            choose = _options(class_order=order)
        outputs = {label: swap.get(output, output) for label, output in labels.outputs.items()}
        what = f"the classes {label_of[first]!r} and {label_of[second]!r} swapped"
        yield Reading(what, choose, _present_order(loaded, context), outputs=outputs)


def _fitting_orders(loaded: LoadedModel, context: RunContext) -> dict[str, dict[Label, int]]:
    name, fitting = loaded.module.name, {}
    names = context.models[name].labels.class_names
    for order in sorted(ORDERS, key=lambda order: not order.startswith("from-")):
        with suppress(BrittleError):
            fitting[order] = map_in_order(context.reader.source, name, names, order).outputs
    return fitting


def _present_order(loaded: LoadedModel, context: RunContext) -> str:
    now = context.models[loaded.module.name].labels.outputs
    same = (order for order, found in _fitting_orders(loaded, context).items() if found == now)
    order = None if context.settings.restrict_classes else next(same, None)
    return _order_setting(order, context) if order else "list its 'classes' in its options"


def _order_setting(order: str, context: RunContext) -> str:
    is_alone = len(context.settings.models) == 1
    return f"pass --class-order {order}" if is_alone else _options(class_order=order)
