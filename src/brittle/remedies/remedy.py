"""What a search does differently on a model that hides its gradient, and a pass that does it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from brittle.core.tiles import Tiles
from brittle.remedies.bridges import Bridge
from brittle.remedies.scores import scores_from
from brittle.remedies.traced import Place, Sources, Traced

Forward = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Remedies:
    draws: int = 0  # of a random model, for each gradient
    scores: tuple[Place, ...] = ()  # in place of its output: one layer's, or one for each voter
    surrogate_scores: bool = False  # or else the scores of the user's surrogate
    rejoin: bool = False
    straight_through: bool = False
    bridges: Mapping[Place, Bridge] = field(default_factory=dict)
    without_surrogate: bool = False  # the user's whole surrogate, if there is one, is not followed
    cut: Place | None = None  # the first layer, if the step before it treats each tile alone
    tiles: Tiles | None = None
    rough: bool = False  # small differences say nothing of its gradient, which was tried otherwise

    @property
    def changes_the_pass(self) -> bool:
        return bool(self.scores or self.rejoin or self.straight_through or self.bridges)

    def in_words(self) -> dict[str, str]:
        """Each remedy by name, as a phrase that follows "The search"."""
        scores = "the scores before its output"
        if len(self.scores) > 1:
            scores = f"the scores of the {len(self.scores)} networks that vote in it"
        elif self.surrogate_scores:
            scores = "the scores of its surrogate"
        steps = (
            "the step that cuts"
            if len(self.bridges) == 1
            else f"{len(self.bridges)} steps that cut"
        )
        words = {
            "draws": (self.draws, f"averages each gradient over {self.draws} draws (EOT)"),
            "scores": (self.scores or self.surrogate_scores, f"attacks {scores}"),
            "rejoin": (
                self.rejoin,
                "keeps the gradient where the model detaches it or turns it off",
            ),
            "straight_through": (
                self.straight_through,
                "passes the gradient straight through rounding (BPDA)",
            ),
            "bridge": (
                self.bridges,
                f"follows a fitted map across {steps} the gradient (BPDA)",
            ),
            "tiles": (
                self.tiles,
                f"tries values for {self.tiles} through the step before the network",
            ),
            "random_search": (
                self.rough,
                "goes on with random search on the images where that gains",
            ),
        }
        return {name: text for name, (is_used, text) in words.items() if is_used}

    def forward(
        self, module: Forward, pixels: Tensor, classes: int, at_cut: Forward | None = None
    ) -> Tensor:
        """The module's outputs or its scores. `at_cut` changes what the first layer is given."""
        needs_gradient = pixels.requires_grad and torch.is_grad_enabled()
        if not (self.scores or at_cut or (needs_gradient and self.changes_the_pass)):
            return module(pixels)
        bridges = self.bridges if needs_gradient else {}
        unmet = {*bridges, *([self.cut] if at_cut else [])}

        def before_layer(place: Place, given: Tensor, sources: Sources) -> Tensor:
            unmet.discard(place)
            if at_cut and place == self.cut:
                return at_cut(given)
            return bridges[place].across(given, sources) if place in bridges else given

        rejoin, changed = self.rejoin and needs_gradient, before_layer if unmet else None
        with Traced(pixels, classes, rejoin, self.straight_through, changed) as traced:
            outputs = module(pixels.clone())
        found = [traced.by_class[place] for place in self.scores if place in traced.by_class]
        if (unmet or len(found) < len(self.scores)) and len(pixels) > 1:
            # The model splits its batch, so only a lone image reaches its layers whole.
            return torch.cat(
                [self.forward(module, one, classes, at_cut) for one in pixels.split(1)]
            )
        return scores_from(found, outputs) if found else outputs

    @torch.no_grad()
    def behind_cut(self, module: Forward, pixels: Tensor, classes: int) -> Tensor:
        """What the first layer is given. The rest of the model doesn't run."""

        def stop(given: Tensor) -> Tensor:
            raise _Reached(given)

        given = pixels  # if a pass skips that layer
        try:
            self.forward(module, pixels, classes, stop)
        except _Reached as reached:
            given = reached.args[0]
        if len(given) < len(pixels):
            return torch.cat([self.behind_cut(module, one, classes) for one in pixels.split(1)])
        return given.reshape(len(pixels), -1, *pixels.shape[2:])


class _Reached(BaseException):
    """Ends a pass early. It is no `Exception`, so that no model or wrapper catches it."""
