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
# One search can't see a second optimum, so a margin under this share of the lost one gets restarts.
RESTARTED = 0.3


def looks_smooth(linear: Linearised) -> bool:
    """Whether the gradient hardly turns between the image and the best point."""
    return float(linear.turn) < SMOOTH_TURN


def is_curved(linear: Linearised) -> bool:
    """Whether the linear model errs too much at the best point to say anything."""
    return float(linear.curvature) > MOST_CURVATURE


def first_estimate(linear: Linearised, history: History) -> float:
    """Add the other classes to the history, and estimate what a longer search might gain."""
    nearest, margin, turn = int(linear.nearest), float(linear.margin), float(linear.turn)
    predicted = dict(zip(linear.classes[0].tolist(), linear.predicted[0].tolist(), strict=True))
    missed = margin - predicted.get(nearest, margin)
    lost = max(0, history.clean_margin - min(margin, *predicted.values()))
    # They keep the linear model's order, behind the nearest class.
    for other, lowest in predicted.items():
        history.margins.setdefault(other, max(lowest + missed, margin))
    # No search has aimed at them, so the linear model gets less trust.
    doubt = LEAST_DOUBT + BY_CURVATURE * float(linear.curvature)
    doubted = (linear.predicted - doubt * linear.falls)[linear.classes != nearest]
    overtaken = max(abs(missed), margin - min(doubted.tolist(), default=margin))
    history.first_gain = (
        (FIRST.share + BY_TURN * turn**2) * lost
        + BY_SLACK * float(linear.slack)
        + FIRST.factor * overtaken
    )
    return max(history.first_gain, RESTARTED * lost)
