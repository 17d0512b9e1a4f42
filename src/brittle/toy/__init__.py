"""The paper's toy experiment: networks trained on two images of a stripe, and then attacked."""

from brittle.toy.experiment import estimate_seconds, run_toy
from brittle.toy.settings import ToySettings

__all__ = ["ToySettings", "estimate_seconds", "run_toy"]
