"""What `--set toy.KEY=VALUE` can change."""

from typing import Any, Literal

from pydantic import Field, field_validator

from brittle.config.options import Options
from brittle.paper.toy.networks import NETWORKS, PATCH


class ToySettings(Options):
    seeds: int = Field(5, gt=0, description="how many times each network is trained")
    size: int = Field(
        224, gt=0, multiple_of=PATCH, description=f"the images' side, a multiple of {PATCH}"
    )
    networks: str = Field(",".join(NETWORKS), description="the networks to train")
    normalisation: Literal["imagenet", "half"] = Field(
        "imagenet", description="the input's mean and std: imagenet, or half for 0.5 and 0.5"
    )
    train_steps: int = Field(60, gt=0, description="Adam steps on the two images")
    train_rate: float = Field(1e-3, gt=0, description="Adam's learning rate in training")
    cw_rounds: int = Field(3, gt=0, description="values of c that C&W tries")
    cw_steps: int = Field(120, gt=0, description="C&W's steps a round")
    # C&W's own estimates of these two assume a linear model, and the ViT and Mixer are far from it.
    cw_rate: float = Field(0.03, gt=0, description="C&W's learning rate")
    cw_first_c: float = Field(30, gt=0, description="C&W's c in the first round")
    ddn_steps: int = Field(150, gt=0, description="DDN's steps")
    starts: int = Field(8, ge=0, description="the multistart search's starting points; 0 for none")
    start_steps: int = Field(20, gt=0, description="its steps from each; refinements scale with it")
    pgd_steps: int = Field(20, gt=0, description="PGD's steps")
    pgd_radius: float = Field(40, gt=0, description="PGD's L2 radius")

    @field_validator("networks", mode="before")
    @classmethod
    def _known_networks(cls, written: Any) -> str:
        """Put the names in one order and spelling, so that the same choice resumes its folder."""
        parts = written if isinstance(written, list | tuple) else str(written).split(",")
        asked = {str(part).strip().casefold() for part in parts} - {""}
        known = [name for name in NETWORKS if name.casefold() in asked]
        if not known or len(known) < len(asked):
            raise ValueError(f"choose from {', '.join(NETWORKS)}")
        return ",".join(known)

    @property
    def names(self) -> list[str]:
        return self.networks.split(",")
