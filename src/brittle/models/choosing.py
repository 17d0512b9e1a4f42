"""Chooses the form in which a model is judged: a copy if one is faithful, and else itself."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from brittle.core.errors import BrittleError
from brittle.models import own
from brittle.models.classifier import Classifier, Form
from brittle.models.copying import HALF_SLACK, TOLERANCE, answers, clone, departure, unless_it_fails
from brittle.models.guarded import Finding
from brittle.models.lent import Lent, all_borrowed, on_trial
from brittle.models.parts import reach
from brittle.models.settling import settle

QUESTION = "Does the copy that is judged answer as the model does?"
LENT = "The model itself is judged, on its own device."


class Trial(NamedTuple):
    """What a run's models are tried on."""

    pixels: Tensor  # two images, on the run's device
    alone: bool  # the user has asked for batches of one image


def ready(model: Classifier, load: Callable[[Form], Classifier], trial: Trial) -> Classifier:
    """The model, or another form of it that `load` gives, guarded and on the trial's device."""
    pixels, alone = trial
    if model.form == "lent":
        model.findings.append(Finding(QUESTION, "It can't be copied whole.", False, LENT))
    elif model.checkpoint.is_users:
        is_untouched = not model.checkpoint.is_copy and model.stored_precision in ("", "float32")
        if not (is_untouched and runs_on(model, pixels)):
            model = _faithful_form(model, load, pixels)
    if isinstance(model.network, Lent):
        model.network.device = _home(model.network)
    with all_borrowed(model.to(pixels.device)):
        settle(model, pixels[:1], alone, model.checkpoint.quantised)
    return model


def check_edited_copy(name: str, module: nn.Module, inputs: Tensor) -> None:
    """Refuse to load weights or a head into a copy that doesn't answer as the module does."""
    original = Lent(own.inner(module))
    made = clone(own.inner(module))
    if not runs_on(original, inputs):  # CLIP, for one, needs more than images
        return
    if made is None or _departure(original, Lent(made), inputs) > TOLERANCE:
        raise BrittleError(f"Can't load {name}. {own.NO_COPY}")


def _faithful_form(
    widened: Classifier, load: Callable[[Form], Classifier], pixels: Tensor
) -> Classifier:
    itself = load("lent")
    lent = itself.network
    assert isinstance(lent, Lent)
    at_home = pixels.to(_home(lent))  # another device has other random draws
    if not runs_on(itself, at_home):  # as with mixed dtypes that count on autocast
        return widened
    tolerance = TOLERANCE * (HALF_SLACK if "float16" in widened.stored_precision else 1)
    for form in ("widened", "as stored"):
        copy = widened if form == "widened" else load("as stored")
        if form == "as stored":
            copy.input_type = lent.dtype or torch.float32
        found = _departure(itself, copy.to(at_home.device), at_home)
        if found <= tolerance and runs_on(copy, pixels):
            measured = f"Their outputs differ by {found:.1g} of their spread."
            copy.findings.append(Finding(QUESTION, measured, True))
            return copy
    itself.findings.append(Finding(QUESTION, "No copy gave its outputs.", False, LENT))
    return itself


def _home(lent: Lent) -> torch.device:
    """Where the model's weights are, even if it lists none of them."""
    devices = (weight.device for weight in reach(lent.model).parameters)
    return lent.device or next(devices, torch.device("cpu"))


def _departure(model: nn.Module, copy: nn.Module, pixels: Tensor) -> float:
    with on_trial(model), on_trial(copy):
        return departure(model, copy, pixels)


def runs_on(model: nn.Module, pixels: Tensor) -> bool:
    """Move the model to these pixels, and say whether it answers."""
    with unless_it_fails(), on_trial(model.to(pixels.device)):
        answers(model, pixels)
        return True
    return False
