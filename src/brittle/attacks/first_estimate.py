"""What a longer search might gain on an image, judged by a linear model of the network."""

from brittle.attacks.adaptive import History
from brittle.attacks.linearisation import Linearised
from brittle.attacks.rounds import FIRST

# The estimate adds this many times the lost margin for the square of the gradient's turn,
# and this many times the slack.
BY_TURN, BY_SLACK = 2, 1.5
# A class may fall further than the linear model says, by this share and this many curvatures.
LEAST_DOUBT, BY_CURVATURE = 0.1, 2
SMOOTH_TURN, MOST_CURVATURE = 0.3, 0.3
# From this rank of the gradient, a margin is a sum over so many pixels that its optima are alike.
HIGH_RANK = 48
# One search can't see a second optimum, so a margin under this share of the lost one gets restarts.
RESTARTED = 0.3


def looks_smooth(linear: Linearised) -> bool:
    """Whether searches for one class should all end at about the same margin."""
    return _hardly_turns(linear) or _has_high_rank(linear)


def is_predictable(linear: Linearised) -> bool:
    """Whether the linear model can also be trusted for the classes that no search has aimed at."""
    return _hardly_turns(linear) and _has_high_rank(linear)


def is_curved(linear: Linearised) -> bool:
    """Whether the linear model errs too much at the best point to say anything."""
    return float(linear.curvature) > MOST_CURVATURE


def first_estimate(linear: Linearised, history: History) -> float:
    """Add the other classes to the history, and estimate what a longer search might gain."""
    nearest, margin, lost = int(linear.nearest), float(linear.margin), _lost(linear)
    predicted = dict(zip(linear.classes[0].tolist(), linear.predicted[0].tolist(), strict=True))
    missed = margin - predicted.get(nearest, margin)
    # They keep the linear model's order, behind the nearest class.
    for other, lowest in predicted.items():
        history.margins.setdefault(other, max(lowest + missed, margin))
    by_turn = (FIRST.share + BY_TURN * float(linear.turn) ** 2) * lost
    by_slack = BY_SLACK * float(linear.slack)
    overtaken = FIRST.factor * max(abs(missed), _overtaken(linear, margin))
    if is_predictable(linear):  # then both estimate the same fall, so it counts once
        gain = by_turn + max(by_slack, overtaken)
    else:
        gain = by_turn + by_slack + overtaken
    history.first_gain = min(gain, lost) if _has_high_rank(linear) else gain
    return max(gain, RESTARTED * lost)


def estimate_after_a_search(linear: Linearised, margin: float) -> float:
    """Estimate the gain again, once a search has gone on from the best point to this margin."""
    trend = float(linear.margin) - margin
    return max(trend + RESTARTED * _lost(linear), _overtaken(linear, margin))


def _hardly_turns(linear: Linearised) -> bool:
    return float(linear.turn) < SMOOTH_TURN


def _has_high_rank(linear: Linearised) -> bool:
    return int(linear.rank) >= HIGH_RANK


def _lost(linear: Linearised) -> float:
    """How far the margin falls, at the best point or by the linear model."""
    lowest = min(float(linear.margin), float(linear.predicted.min()))
    return max(0, float(linear.clean_margin) - lowest)


def _overtaken(linear: Linearised, margin: float) -> float:
    """How far below this margin another class might fall. No search has aimed at those."""
    doubt = LEAST_DOUBT + BY_CURVATURE * float(linear.curvature)
    doubted = (linear.predicted - doubt * linear.falls)[linear.classes != int(linear.nearest)]
    return margin - min(doubted.tolist(), default=margin)
