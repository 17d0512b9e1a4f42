"""The attack registry. Each entry becomes a study of the same name."""

from brittle.attacks.base import Attack
from brittle.attacks.fgsm import FGSM
from brittle.attacks.pgd import PGD

ATTACKS: dict[str, type[Attack]] = {
    "fgsm": FGSM,
    "pgd": PGD,
}
