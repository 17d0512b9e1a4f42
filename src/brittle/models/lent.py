"""A caller's own model, used where it is and handed back as it was."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from brittle.core.errors import is_out_of_memory
from brittle.models.freezing import freeze
from brittle.models.guarded import Guarded
from brittle.models.parts import Parts, on_each_call, reach
from brittle.models.state import generators_restored, undone


class Loan(NamedTuple):
    parts: Parts
    undo: ExitStack  # hands them back


class Lent(nn.Module):
    """Runs a model frozen, on its own device and in its own dtype. Nothing moves or converts it."""

    def __init__(self, model: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.model = model
        self.device = next((tensor.device for tensor in self.parameters()), None)
        self.dtype: torch.dtype | None = None  # of its input, as the first pass shows
        self.hidden: list[nn.Module] = []  # the layers that only a pass showed
        self._loan: Loan | None = None

    def train(self, mode: bool = True) -> Self:
        return self

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        raise TypeError("The model is lent because no copy of it will do.")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loan": None}

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Freeze the model until the block ends. Outside one, each pass does that for itself."""
        if self._loan is not None:
            yield
            return
        parts = reach([self.model, self.hidden])
        with ExitStack() as loan:
            loan.callback(setattr, self, "_loan", None)
            self._loan = Loan(parts, loan)
            loan.enter_context(generators_restored(parts.generators))
            _borrow(parts.modules, parts.parameters, loan)
            yield

    def forward(self, inputs: Tensor) -> Any:
        with self.borrowed():
            if self.dtype is None:
                return self._first_pass(inputs)
            # Copied, since a model may change its input in place.
            return self.model(inputs.to(self.device, self.dtype, copy=True))

    def _first_pass(self, inputs: Tensor) -> Any:
        """Find the dtype that the model takes, and borrow each further layer that it calls."""
        assert self._loan is not None
        listed, undo = self._loan
        known = set(map(id, listed.modules))

        def borrow(module: nn.Module) -> None:
            if id(module) in known:
                return
            parts = reach(module)
            new = [part for part in parts.modules if id(part) not in known]
            # A layer with no state may have been made by this very pass.
            if parts.parameters or next(module.buffers(), None) is not None:
                known.update(map(id, new))
                self.hidden += new
                _borrow(new, parts.parameters, undo)

        weights = (p.dtype for p in listed.parameters if p.is_floating_point())
        errors = []
        for dtype in dict.fromkeys([torch.float32, *weights]):
            try:
                with on_each_call(borrow):
                    output = self.model(inputs.to(self.device, dtype, copy=True))
            except Exception as error:  # a model's own code raises all kinds
                if is_out_of_memory(error):
                    raise
                errors.append(error)
            else:
                self.dtype = dtype
                return output
        raise errors[-1]


@contextmanager
def all_borrowed(model: nn.Module) -> Iterator[None]:
    """Keep each lent part of the model frozen until the block ends, backward passes included."""
    with ExitStack() as undo:
        for part in model.modules():
            if isinstance(part, Lent):
                undo.enter_context(part.borrowed())
        yield


def layers_of(parts: Parts) -> list[nn.Module]:
    """A network's modules, without Brittle's own wrappers."""
    return [part for part in parts.modules if not isinstance(part, Lent | Guarded)]


@contextmanager
def on_trial(network: nn.Module) -> Iterator[None]:
    """For passes of a network that has no guards yet. Whatever they change is undone."""
    with all_borrowed(network), undone(layers_of(reach(network)), counters=True):
        yield


def _borrow(modules: Sequence[nn.Module], weights: Sequence[Tensor], undo: ExitStack) -> None:
    for weight in weights:
        if weight.requires_grad and weight.is_leaf:
            undo.callback(weight.requires_grad_, True)
            weight.requires_grad_(False)
    # A `train` of a module's own may do anything, such as merge an adapter into the weights.
    special = [module for module in modules if type(module).train is not nn.Module.train]
    undo.enter_context(undone(modules, parameters=False))
    undo.enter_context(undone({part: None for module in special for part in module.modules()}))
    for module in reversed(modules):  # undone from the top down, since `train` reaches children
        if isinstance(module, torch.jit.ScriptModule):
            with suppress(AttributeError):  # a frozen one has no mode
                undo.callback(setattr, module, "training", module.training)
        elif module in special:
            undo.callback(_set_mode, module, module.training)
    freeze(modules)


def _set_mode(module: nn.Module, training: bool) -> None:
    with suppress(NotImplementedError):  # an exported graph inside it has no mode to set
        module.train(training)
