"""Finds a network's tensors in a weights file by their names and shapes, and loads them."""

import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from brittle.core.errors import BrittleError, gist, some_of
from brittle.models.classifier import Checkpoint
from brittle.models.metadata import Normaliser, classes_in, normalisers_in
from brittle.models.weights_file import WeightsFile, read_weights

State = dict[str, Any]

# DataParallel, torch.compile, FSDP and activation checkpointing may wrap any inner part.
WRAPPER = re.compile(r"\.(module|_orig_mod|_\w+_wrapped_module)(?=\.)")
AUXILIARY = re.compile(r"aux", re.IGNORECASE)  # heads that only training uses
TRAINING = re.compile(r"criterion|loss|metric", re.IGNORECASE)  # tensors that change no answer
RAW = ("state_dict", "model_state_dict", "model")  # sets under these keys are named first
TOP = "."  # the 'weights_key' of a set that is under no key


class Misfit(Exception):
    """Why some tensors aren't the network's."""


@dataclass
class Beside:
    """What a weights file holds beside the network's own tensors."""

    file: str
    notes: list[str] = field(default_factory=list)
    classes: tuple[str, ...] | None = None
    normalisers: dict[Normaliser, str] = field(default_factory=dict)  # each with its mean's key
    is_layer: bool = False  # the normaliser was saved as a part of the model
    unused: list[str] = field(default_factory=list)  # other tensors that were saved as such parts

    def add_to(self, checkpoint: Checkpoint, normalised: bool) -> None:
        """`normalised` says that the user gave a mean and std, which win over the file's."""
        checkpoint.notes += self.notes
        checkpoint.saved_classes = self.classes
        if self.unused:
            problem = (
                f"{self.file} also holds tensors that the network has no place for: "
                f"{some_of(self.unused, 4)}."
            )
            if not normalised:
                raise BrittleError(
                    f"{problem} If the model needs them, give all of it as FILE.py:FUNCTION. If "
                    "they only normalise its input, or do nothing, give 'mean' and 'std' in its "
                    "options."
                )
            checkpoint.notes.append(f"{problem} They are left out.")
        if normalised or not self.normalisers:
            return
        if len(self.normalisers) > 1:
            raise BrittleError(
                f"{self.file} holds normalisers that differ: "
                f"{some_of(list(self.normalisers.values()), 4)}. Give 'mean' and 'std' in its "
                "options."
            )
        (((checkpoint.mean, checkpoint.std), key),) = self.normalisers.items()
        checkpoint.normalised_by = f"{key} in its weights file"
        checkpoint.stated |= {"mean"} if self.is_layer else set()


def load_weights(
    network: nn.Module,
    path: Path,
    key: str | None,
    removed: tuple[str, ...],
    shaped_for: Callable[[State], nn.Module] | None = None,
) -> tuple[nn.Module, Beside]:
    """Return the network, or the variant of it that the tensors call for, loaded."""
    file, shaped_for = read_weights(path), shaped_for or (lambda _: network)
    states = _states(file, network, removed)
    fitting, misfits = {}, {}
    for place, state in states.items():
        try:
            _load(shaped_for(state), state)
            fitting[place] = state
        except Misfit as misfit:
            misfits[place] = f"Under {place[:-1]!r}, {misfit} " if place else f"In it, {misfit} "
    if not fitting:
        raise BrittleError(
            f"{path} doesn't fit this architecture, or this 'size'. "
            f"{next(iter(misfits.values()), '')}{file.describe()} "
            f"The architecture's keys are {some_of(list(network.state_dict()), 4)}. For a variant "
            "of one of timm's, give its 'arguments' in the options."
        )
    raw = next(iter(fitting.values()))
    for place, averages in _parameters_alone(file, states, shaped_for(raw), raw):
        fitting.setdefault(place, raw | averages)

    place = pick(file, fitting, key)
    network = shaped_for(fitting[place])
    _load(network, fitting[place])
    used = {id(value) for state in fitting.values() for value in state.values()}
    beside = _beside(file, fitting[place], used)
    beside.notes += filter(None, [choice_note(file, fitting, place)])
    return network, beside


def pick(file: WeightsFile, states: dict[str, State], key: str | None) -> str:
    """The place that `key` names or leads to. Nothing tells which of two unlike sets was meant."""
    named = "" if key == TOP else f"{key}."
    if key and named in states:
        return named
    places = [place for place in states if not key or place.startswith(f"{key}.")]
    if not places:
        raise BrittleError(
            f"{file.path} has no weights that fit under the 'weights_key' {key!r}. Those that fit "
            f"are under {some_of([_shown(place) for place in states])}."
        )
    if not all(_same(states[places[0]], states[place]) for place in places):
        raise BrittleError(
            f"{file.path} holds several sets of weights that differ, as raw and averaged ones do. "
            f"Give one of {some_of([_shown(place) for place in places])} as 'weights_key' in its "
            "options."
        )
    return places[0]


def by_preference(place: str) -> list[int]:
    return [RAW.index(part) if part in RAW else len(RAW) for part in place.split(".")[:-1]]


def choice_note(file: WeightsFile, states: dict[str, State], place: str) -> str:
    others = [_shown(other) for other, state in states.items() if not _same(state, states[place])]
    if not others:
        return ""
    return (
        f"{file.path.name} holds several sets of weights. Those under {_shown(place)} are used, "
        f"not those under {some_of(others)}."
    )


def _shown(place: str) -> str:
    return repr(place[:-1] or TOP)


def _same(first: State, second: State) -> bool:
    pairs = ((value, second.get(name)) for name, value in first.items())
    tensors = ((a, b) for a, b in pairs if isinstance(a, Tensor) and a.is_floating_point())
    return all(isinstance(b, Tensor) and _is_rounding_of(a, b) for a, b in tensors)


def _is_rounding_of(first: Tensor, second: Tensor) -> bool:
    """Whether they are equal in the coarser of their dtypes."""
    coarser = min(first.dtype, second.dtype, key=lambda dtype: dtype.itemsize)
    return torch.equal(first.to(coarser), second.to(coarser))


def _states(file: WeightsFile, network: nn.Module, removed: tuple[str, ...]) -> dict[str, State]:
    """The tensors at each place in the file that has many of the network's names."""
    own = {WRAPPER.sub("", name): name for name in network.state_dict()}
    learnt = {WRAPPER.sub("", name) for name, _ in network.named_parameters()} or own.keys()
    counts: Counter[str] = Counter()
    for name in file.tensors:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
        counts.update(name[:start] for start in starts if WRAPPER.sub("", name[start:]) in learnt)
    most = max(counts.values(), default=0)
    places = sorted((p for p in counts if 2 * counts[p] >= most), key=by_preference)

    states = {}
    for place in places:
        inside = {n: WRAPPER.sub("", n[len(place) :]) for n in file.entries if n.startswith(place)}
        state = {own[inner]: file.entries[name] for name, inner in inside.items() if inner in own}
        homes = {file.homes[name] for name, inner in inside.items() if inner in own}
        copies = tuple(p for p in places if len(p) > len(place) and counts[p] == most)
        for name, inner in inside.items():
            value = file.entries[name]
            if inner in own or not isinstance(value, Tensor) or inner.startswith(removed):
                continue
            # A layer too many must not be dropped: ResNet-34 has every tensor of ResNet-18.
            layer = value.squeeze().ndim > 1 or inner.endswith(("bias", "running_mean"))
            beside = file.homes[name] in homes and not name.startswith(copies)
            if hasattr(network, inner.partition(".")[0]) or (layer and beside):
                state[inner] = value
        states[place] = state
    return states


def _load(network: nn.Module, state: State) -> None:
    own = network.state_dict()
    given: Any = OrderedDict((n, value) for n, value in state.items() if not AUXILIARY.match(n))
    for name in filter(AUXILIARY.match, own):
        if getattr(state.get(name), "shape", None) == own[name].shape:
            given[name] = state[name]
        else:  # NaN, so that a network that does use this head can't give a result
            given[name] = own[name] * torch.nan if own[name].is_floating_point() else own[name]
    given._metadata = {"": {"version": network._version}}  # MNASNet loads nothing without it
    try:
        missing, extra = network.load_state_dict(given, strict=False)
    except RuntimeError as error:
        raise Misfit(f"the shapes differ. {gist(error)}") from error
    faults = {"are missing": missing, "have no place": extra}
    if found := [f"{some_of(names, 4)} {fault}" for fault, names in faults.items() if names]:
        raise Misfit("; ".join(found) + ".")


def _parameters_alone(
    file: WeightsFile, states: dict[str, State], network: nn.Module, raw: State
) -> Iterator[tuple[str, State]]:
    """Yield the sets that have no buffers, by name or in order, as many averagers keep them."""
    shapes = {name: parameter.shape for name, parameter in network.named_parameters()}
    listed = {
        f"{name}.": dict(zip(shapes, value, strict=True))
        for name, value in file.entries.items()
        if isinstance(value, list | tuple) and len(value) == len(shapes) > 0
    }
    taken = {id(value) for value in raw.values()}
    for place, state in (states | listed).items():
        fit = (
            name in shapes and getattr(v, "shape", None) == shapes[name]
            for name, v in state.items()
        )
        if all(fit) and taken.isdisjoint(map(id, state.values())):
            yield place, state


def _beside(file: WeightsFile, state: State, used: set[int]) -> Beside:
    loaded = {id(value) for value in state.values()}
    homes = {file.homes[name] for name, value in file.tensors.items() if id(value) in loaded}
    rest = {name: value for name, value in file.entries.items() if id(value) not in used}
    # The tensors that were saved in one dict with the network, as a wrapper's own are.
    parts = [
        name
        for name, value in file.tensors.items()
        if name in rest and file.homes[name] in homes and value.is_floating_point()
    ]
    beside = Beside(file.path.name, classes=classes_in(rest))
    has_its_own = any(normalisers_in(state))
    for mean, std, normaliser in normalisers_in(rest):
        is_layer = mean in parts
        # A single number elsewhere may be any statistic of the training.
        if not has_its_own and (is_layer or len(normaliser.mean) == 3):
            beside.normalisers.setdefault(normaliser, mean)
            beside.is_layer |= is_layer
            parts = [name for name in parts if name not in (mean, std)]
    beside.unused = [name for name in parts if not TRAINING.search(name)]
    return beside
