"""A short probe of a model on a few images, which chooses the remedies that its searches need.

Every choice is measured, and only guides the search. A wrong one can't make an example count.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from brittle.attacks.losses import negative_margin
from brittle.core.access import Access
from brittle.core.generators import fixed_randomness
from brittle.core.tensors import dot
from brittle.engine.device import PHOTOGRAPH
from brittle.engine.gradients import differentiate
from brittle.engine.model import Model
from brittle.models.copying import uncompiled, unless_it_fails
from brittle.remedies.bridges import Watched, find_bridges, first_step_misleads, watch
from brittle.remedies.randomness import passes_until_a_change
from brittle.remedies.remedy import Remedies
from brittle.remedies.scores import by_class, find_scores, responding
from brittle.remedies.tiles import find_tiles
from brittle.remedies.traced import LAYERS, Place
from brittle.store.manifest import Check
from brittle.threats.l2 import L2

DRAWS = 8
DIFFERENCES = (1e-3, 1e-4)  # in each pixel; a deep network may be linear only over the smaller
GRADIENT_ERROR = 0.2  # as a share of the gradient's own length
RADIUS, STEPS = 0.1, 6  # of the short attack that gradients are compared by
CLEARLY = 1.1  # times as strong as a simpler gradient
EXACT = 1.5  # times as much merit, for a gradient that matches finite differences
BEATS_NOISE = 2  # times
UNEXPLAINED = 0.5  # the most of a step's changes that a bridge from the pixels may miss
AGREEMENT = 0.8  # of a surrogate's answers with its model's


def images_to_probe(model: Model[Any]) -> int:
    """Fewer photographs than small images, whatever the batch size."""
    return 8 if _has_small_images(model) else 4


def repeats_to_probe(model: Model[Any]) -> int:
    """Passes that look for randomness from a generator of the model's own."""
    return 100 if _has_small_images(model) else 20


def _has_small_images(model: Model[Any]) -> bool:
    return 8 * model.probe[0, 0].numel() <= PHOTOGRAPH


@dataclass
class Diagnosis:
    """Probes `model` on `images`. Its methods are the steps, and each adds to the two results."""

    model: Model[Any]
    images: Tensor
    remedies: Remedies = field(default_factory=Remedies)
    checks: list[Check] = field(default_factory=list)

    def run(self, access: Access, repeats: int, draws: int = 0) -> None:
        """Make the checks that bear on attacks with this access."""
        with uncompiled():
            self.check_randomness(repeats, draws)
            if access is Access.GRADIENTS:
                self.check_scores_and_gradient()
            elif access is Access.SCORES:
                self.check_scores()

    def check_randomness(self, repeats: int, draws: int = 0) -> None:
        """`draws` is the user's own number, if there is one."""
        model = self.model
        with fixed_randomness(model.device):
            count, is_random = passes_until_a_change(
                model.module, self.images, model.outputs.classes, repeats
            )
        self.remedies = replace(self.remedies, draws=draws or (DRAWS if is_random else 0))
        measured = (
            f"Its outputs for the same pixels changed within {count} passes."
            if is_random
            else f"Its outputs for the same pixels were the same in {count} passes."
        )
        self._note("randomised", "Do its answers repeat?", measured, not is_random, "draws")

    def check_scores_and_gradient(self) -> None:
        before, count = self.remedies, len(self.checks)
        if self.check_scores():
            self._check_gradient()
        if self.failures and len(self.images) > 1:
            # A model that takes its images one by one shows its layers only to a lone image.
            alone = Diagnosis(self.model, self.images[:1], before, self.checks[:count])
            alone.check_scores_and_gradient()
            if not alone.failures and (alone.remedies.scores or alone.remedies.bridges):
                self.remedies, self.checks = alone.remedies, alone.checks

    @property
    def failures(self) -> list[Check]:
        """The checks that failed, and that nothing mends."""
        return [check for check in self.checks if not (check.passed or check.remedy)]

    @property
    def is_constant(self) -> bool:
        """Whether the model gave one output for everything, as a new one may."""
        outputs = torch.cat(self._outputs)
        return bool((outputs == outputs[:1]).all())

    def check_scores(self) -> bool:
        """Return whether the search has scores to follow."""
        count, rows = int(responding(*self._outputs).sum()), len(self.images)
        if count < rows:
            self.remedies = replace(self.remedies, scores=self._inner_scores())
        measured = f"Its output's scores changed with the pixels on {count} of {rows} images."
        passed = not self.remedies.scores and count >= rows / 2
        if not (passed or self.remedies.scores):
            self.remedies = replace(self.remedies, surrogate_scores=self._follows_a_surrogate)
        has_scores = passed or "scores" in self.remedies.in_words()
        if not has_scores:
            measured += " No layer with its scores was found, so let it return its logits."
        self._note("scores", "Does its output have usable scores?", measured, passed, "scores")
        return has_scores

    @property
    def _follows_a_surrogate(self) -> bool:
        return self.model.surrogate is not None and not self.remedies.without_surrogate

    def check_surrogate(self, alike: int, count: int) -> None:
        """Drop a whole surrogate that gives the model's answer on too few of these images."""
        passed = alike >= AGREEMENT * count
        self.remedies = replace(self.remedies, without_surrogate=not passed)
        measured = f"Its surrogate gives its answer on {alike} of {count} clean images."
        remedy = "" if passed else "The search doesn't follow it."
        self.checks.append(
            Check(
                name="surrogate",
                question="Does its surrogate agree with it?",
                measured=measured,
                passed=passed,
                remedy=remedy,
            )
        )

    def _check_gradient(self) -> None:
        question = "Does its gradient match finite differences?"
        error = self._gradient_error(self.remedies)
        measured = f"Its gradient is {error:.1%} off finite differences, "
        measured += f"and {GRADIENT_ERROR:.0%} is allowed."
        measured = measured if math.isfinite(error) else "No gradient reaches its input."
        self._note("masked_gradient", question, measured, error <= GRADIENT_ERROR)
        if error > GRADIENT_ERROR:
            self._replace_gradient(error)
        elif not self._follows_a_surrogate:
            self._check_first_step()

    def _check_first_step(self) -> None:
        """A gradient can be exact, and yet say nothing of a change as large as an attack's."""
        pair = self._watch([self._here[:2], self._moved()[:2]])
        if not (pair and first_step_misleads(*pair)):
            return
        found = find_bridges(self._watched[0], self._watched[1:]) if self._watched else {}
        bridges = {place: bridge for place, bridge in found.items() if bridge.source == "pixels"}
        bridged = replace(self.remedies, bridges=bridges, rough=True)
        gain, own = self._margin_taken(bridged), self._margin_taken(self.remedies)
        if bridges and gain > max(CLEARLY * own, 0):
            self.remedies, check = self._with_tiles(bridged), self.checks[-1]
            check.passed = False
            check.measured += (
                f" But in {STEPS} steps it lowers the margin by {own:.3g}, and a smoother one by "
                f"{gain:.3g}."
            )
            self._add_remedy("bridge", "tiles", "random_search")

    def _replace_gradient(self, error: float) -> None:
        own = self.remedies
        best, gain = own, self._margin_taken(own)
        merit = gain
        by_noise = float((self._margins(self._here) - self._margins(self._moved())).abs().nanmean())
        # A surrogate is the user's choice, and stands unless it leads nowhere.
        stands = self._follows_a_surrogate and gain > BEATS_NOISE * by_noise
        for other in [] if stands else self._replacements():
            taken = self._margin_taken(other)
            # On a random model, the exact gradient of one draw may be the wrong one for the mean.
            is_exact = not own.draws and self._gradient_error(other) <= GRADIENT_ERROR
            if (its_merit := taken * (EXACT if is_exact else 1)) > max(CLEARLY * merit, 0):
                best, gain, merit = other, taken, its_merit
        self.checks[-1].measured += (
            f" In {STEPS} steps, the best gradient that was found lowers the margin by {gain:.3g}, "
            f"and noise moves it by {by_noise:.3g}."
        )
        if gain > BEATS_NOISE * by_noise:
            best = self._simplest(best)
            if self._gradient_error(best) > GRADIENT_ERROR:
                best = self._with_tiles(replace(best, rough=True))
            # Such a bridge may have the step's geometry wrong, and still beat noise.
            first = [bridge for bridge in best.bridges.values() if bridge.source == "pixels"]
            if best.tiles or all(bridge.unexplained <= UNEXPLAINED for bridge in first):
                self.remedies = best
                self._add_remedy(*(best.in_words().keys() - own.in_words().keys()))
                return
        self.checks[-1].measured += " No sure way round it was found, so it needs a surrogate."
        if not math.isfinite(error):  # a model that calls NumPy can't even run with a gradient
            self.remedies = replace(own, rejoin=True)

    def _note(
        self, name: str, question: str, measured: str, passed: bool, remedy: str = ""
    ) -> None:
        self.checks.append(Check(name=name, question=question, measured=measured, passed=passed))
        if not passed:
            self._add_remedy(remedy)

    def _add_remedy(self, *names: str) -> None:
        words = [text for name, text in self.remedies.in_words().items() if name in names]
        self.checks[-1].remedy = " ".join(f"The search {text}." for text in words)

    @cached_property
    def _dice(self) -> torch.Generator:
        return torch.Generator().manual_seed(0)

    def _noise(self, *sides: int) -> Tensor:
        shape = self.images.shape
        noise = torch.randn(*shape[:2], *(sides or shape[2:]), generator=self._dice)
        return functional.interpolate(noise, shape[2:]).to(self.images)

    @cached_property
    def _here(self) -> Tensor:
        """Points near the images, whose own flat regions can lie exactly on a kink of the model."""
        return (0.02 + 0.96 * self.images + 0.003 * self._noise()).clamp(0.005, 0.995)

    def _moved(self) -> Tensor:
        """Those points, under noise that has both fine and coarse parts."""
        coarse = self._noise(*(max(1, side // 4) for side in self.images.shape[2:]))
        return (self._here + RADIUS * (self._noise() + coarse).clamp(-1, 1)).clamp(0, 1)

    def _repeatably(self, function: Any, *arguments: Any) -> Any:
        """Call it with the same draws each time, so that two passes differ only by their pixels."""
        with fixed_randomness(self.model.device):
            return function(*arguments)

    @cached_property
    def _pair(self) -> tuple[Tensor, Tensor]:
        """Our points, and images of noise."""
        return self._here, torch.rand(self.images.shape, generator=self._dice).to(self.images)

    @cached_property
    def _outputs(self) -> list[Tensor]:
        return [self._repeatably(self.model.judge, pixels) for pixels in self._pair]

    def _inner_scores(self, last_layer: bool = False) -> tuple[Place, ...]:
        """Where the model has its scores, or whether its last layer has them."""
        with unless_it_fails():
            module, classes = self.model.module, self.model.outputs.classes
            first, second = (self._repeatably(by_class, module, x, classes) for x in self._pair)
            if last_layer:
                first = {p: first[p] for p in [p for p in first if p.function in LAYERS][-1:]}
            return find_scores(first, second, torch.cat(self._outputs).argmax(1))
        return ()

    @cached_property
    def _labels(self) -> Tensor:
        return self._outputs[0].argmax(1)

    def _leads(self, remedies: Remedies, pixels: Tensor, seed: int = 0) -> Tensor:
        """The nearest other class's lead over the model's own answer."""
        labels = self._labels
        with fixed_randomness(self.model.device, seed):
            return negative_margin(self.model.logits(pixels, remedies=remedies), labels)

    def _gradient(self, remedies: Remedies, pixels: Tensor, seed: int = 0) -> Tensor:
        leaf = pixels.detach().requires_grad_()
        with unless_it_fails(), torch.enable_grad():  # a model may not bear a gradient
            return differentiate(self._leads(remedies, leaf, seed), leaf).nan_to_num(0, 0, 0)
        return torch.zeros_like(pixels)

    @torch.no_grad()
    def _gradient_error(self, remedies: Remedies) -> float:
        """The median of how far the slope in a random direction is from a central difference."""
        gradient, errors = self._gradient(remedies, self._here), []
        for length in DIFFERENCES:
            step = length * self._noise().sign()
            ahead, behind = (self._leads(remedies, self._here + way) for way in (step, -step))
            missed = ((ahead - behind) / 2 - dot(gradient, step)).abs()
            shares = (missed / (length * L2.norm(gradient))).nan_to_num(torch.inf, torch.inf)
            errors.append(float(shares.sort().values[len(shares) // 2]))
            if errors[-1] <= GRADIENT_ERROR:
                break
        return min(errors)

    @torch.no_grad()
    def _margins(self, pixels: Tensor) -> Tensor:
        """Each image's margin, on other draws than the gradients have."""
        seeds = range(1000, 1000 + (self.remedies.draws or 1))
        return -torch.stack([self._leads(self.remedies, pixels, seed) for seed in seeds]).mean(0)

    def _margin_taken(self, remedies: Remedies) -> float:
        """How far a short attack that follows this gradient lowers the mean margin."""
        pixels, velocity = self._here, torch.zeros_like(self._here)
        for step in range(STEPS):
            seeds = range(4 * step, 4 * step + (4 if remedies.draws else 1))
            gradient = sum(self._gradient(remedies, pixels, seed) for seed in seeds)
            velocity = velocity / 2 + L2.step_direction(torch.as_tensor(gradient))
            if not velocity.any():
                return 0
            change = pixels + RADIUS * (1 - step / STEPS) / 2 * velocity.sign() - self._here
            pixels = (self._here + change.clamp(-RADIUS, RADIUS)).clamp(0, 1)
        return float((self._margins(self._here) - self._margins(pixels)).nanmean())

    @cached_property
    def _watched(self) -> list[Watched]:
        """What each layer is given at our points, and then under several draws of noise."""
        return self._watch([self._here, *(self._moved() for _ in range(4))])

    def _watch(self, points: list[Tensor]) -> list[Watched]:
        module, classes = self.model.module, self.model.outputs.classes
        with unless_it_fails():
            return [self._repeatably(watch, module, pixels, classes) for pixels in points]
        return []

    def _replacements(self) -> list[Remedies]:
        """Other gradients for the model, the simplest first."""
        rejoined = replace(self.remedies, rejoin=True, without_surrogate=True)
        found = [rejoined, replace(rejoined, straight_through=True)]
        if self._watched and (bridges := find_bridges(self._watched[0], self._watched[1:])):
            found.append(replace(found[-1], bridges=bridges))
        # The fault may lie behind the last layer.
        if not rejoined.scores and (scores := self._inner_scores(last_layer=True)):
            found.append(replace(found[-1], scores=scores))
        return found

    def _simplest(self, remedies: Remedies) -> Remedies:
        """Leave out the remedies that don't change the gradient."""
        gradient = self._gradient(remedies, self._here)
        for simpler in ({"straight_through": False}, {"rejoin": False}):
            fewer = replace(remedies, **simpler)  # type: ignore[arg-type]
            remedies = fewer if self._gradient(fewer, self._here).allclose(gradient) else remedies
        return remedies

    def _with_tiles(self, remedies: Remedies) -> Remedies:
        """Add the search through tiles, if the first layer's input lines up with the pixels."""
        height, width = self._here.shape[2:]
        if remedies.draws or not (self._watched and self._watched[0].inputs):
            return remedies
        first = next(iter(self._watched[0].inputs))
        is_flat = len(first.shape) == 1 and first.shape[0] % (height * width) == 0
        if not (is_flat or first.shape[1:] == (height, width)):
            return remedies
        tiled, model = replace(remedies, cut=first), self.model
        step = partial(tiled.behind_cut, model.module, classes=model.outputs.classes)
        tiles = find_tiles(step, self._here, self._moved())
        return replace(tiled, tiles=tiles) if tiles else remedies
