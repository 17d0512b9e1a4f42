"""Finds a network's tensors in a weights file by their names and shapes, and loads them."""

import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from brittle.core.errors import BrittleError, gist, some_of
from brittle.models.weights_file import WeightsFile, read_weights

State = dict[str, Any]

# DataParallel, torch.compile, FSDP and activation checkpointing may wrap any inner part.
WRAPPER = re.compile(r"\.(module|_orig_mod|_\w+_wrapped_module)(?=\.)")
AUXILIARY = re.compile(r"aux", re.IGNORECASE)  # heads that only training uses
RAW = ("state_dict", "model_state_dict", "model")  # sets under these keys are named first
TOP = "."  # the 'weights_key' of a set that is under no key


class Misfit(Exception):
    """Why some tensors aren't the network's."""


def load_weights(
    network: nn.Module,
    path: Path,
    key: str | None,
    removed: tuple[str, ...],
    shaped_for: Callable[[State], nn.Module] | None = None,
) -> tuple[nn.Module, list[str]]:
    """Return the network, or the variant of it that the tensors call for, loaded, with notes."""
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
    notes = [choice_note(file, fitting, place), _unused_note(file, fitting[place], used)]
    return network, [note for note in notes if note]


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


def _unused_note(file: WeightsFile, state: State, used: set[int]) -> str:
    """Name what was saved in one dict with the network, such as a wrapper's normalisation."""
    loaded = {id(value) for value in state.values()}
    homes = {file.homes[name] for name, value in file.tensors.items() if id(value) in loaded}
    unused = [
        f"{name} = {', '.join(f'{x:.4g}' for x in value.flatten().tolist())}"
        if value.numel() == 3
        else name
        for name, value in file.tensors.items()
        if file.homes[name] in homes and id(value) not in used and value.is_floating_point()
    ]
    if not unused:
        return ""
    return (
        f"{file.path.name} also holds tensors that the network has no place for: "
        f"{some_of(unused, 4, '; ')}. If they normalise its input, give 'mean' and 'std' in its "
        "options. If they are layers, give the whole model as FILE.py:FUNCTION."
    )
