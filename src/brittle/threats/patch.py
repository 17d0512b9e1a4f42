"""A square of any content, at any place, that covers at most the share `eps` of the image."""

import torch
from torch import Tensor

from brittle.threats.base import ThreatModel


class Patch(ThreatModel):
    """A candidate is a picture, with one more channel that begins with the top, left and side."""

    def candidates(self, picture: Tensor, top: Tensor, left: Tensor, side: Tensor) -> Tensor:
        place = torch.zeros_like(picture[:, :1])
        place.flatten(1)[:, :3] = torch.stack([top, left, side], 1)
        return torch.cat([picture, place], 1)

    def largest_side(self, eps: Tensor, height: int, width: int) -> Tensor:
        area = eps * height * width * (1 + 4e-6)  # or rounding could take a whole pixel off
        return area.sqrt().floor().clamp_max(min(height, width))

    def origin(self, clean: Tensor) -> Tensor:
        return torch.cat([clean, torch.zeros_like(clean[:, :1])], 1)

    def render(self, candidates: Tensor, clean: Tensor) -> Tensor:
        top, left, side = self.place(candidates).split(1, 1)
        rows, columns = (
            torch.arange(length, device=clean.device) - start
            for length, start in zip(clean.shape[2:], (top, left), strict=True)
        )
        in_rows, in_columns = ((at >= 0) & (at < side) for at in (rows, columns))
        return candidates[:, :-1].where(
            in_rows[:, None, :, None] & in_columns[:, None, None], clean
        )

    def distance(self, candidates: Tensor, clean: Tensor) -> Tensor:
        return self.place(candidates)[:, 2].square() / clean[0, 0].numel()

    def hides_pixels(self, candidates: Tensor) -> Tensor:
        return self.place(candidates)[:, 2] < max(candidates.shape[2:])

    def parameters(self, candidates: Tensor) -> list[list[float]]:
        return self.place(candidates).tolist()

    def place(self, candidates: Tensor) -> Tensor:
        """Each row's top, left and side."""
        return candidates[:, -1].flatten(1)[:, :3].detach().round()


PATCH = Patch()
