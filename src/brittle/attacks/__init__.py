"""The attack registry. Each entry becomes a study of the same name."""

from brittle.attacks.apgd import APGD
from brittle.attacks.autoattack import AutoAttack
from brittle.attacks.bandits import Bandits
from brittle.attacks.base import Attack
from brittle.attacks.boundary import Boundary
from brittle.attacks.carlini_wagner import CarliniWagner
from brittle.attacks.ddn import DDN
from brittle.attacks.deepfool import DeepFool
from brittle.attacks.fgsm import FGSM
from brittle.attacks.fmn import FMN
from brittle.attacks.hopskipjump import HopSkipJump
from brittle.attacks.patch import PatchAttack
from brittle.attacks.pgd import PGD
from brittle.attacks.sigma_zero import SigmaZero
from brittle.attacks.spatial import SpatialGrid
from brittle.attacks.square import Square
from brittle.attacks.strong import Strong

ATTACKS: dict[str, type[Attack]] = {
    "fgsm": FGSM,
    "pgd": PGD,
    "apgd": APGD,
    "cw": CarliniWagner,
    "deepfool": DeepFool,
    "ddn": DDN,
    "fmn": FMN,
    "sigma_zero": SigmaZero,
    "autoattack": AutoAttack,
    "strong": Strong,
    "square": Square,
    "bandits": Bandits,
    "boundary": Boundary,
    "hopskipjump": HopSkipJump,
    "patch": PatchAttack,
    "spatial": SpatialGrid,
}
# These work in one threat alone, which they take without being told.
OWN_NORM = {"patch": "patch", "spatial": "spatial", "sigma_zero": "l0"}
