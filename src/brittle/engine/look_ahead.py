"""Takes several steps of a random search in one batch, where few searches are left to fill it.

Most proposals gain nothing, so the next one starts from the same point. Each search therefore makes
its next few together, and keeps those up to the first that gained: the result is the same.
"""

from collections.abc import Callable
from itertools import accumulate

import torch

from brittle.attacks.base import RandomSearch
from brittle.engine.rows import Running, T

WIDTH = 0.5  # in the steps that a gain has lately taken; then about a fifth are dropped
MEMORY = 0.95  # of those counts, from one batch to the next


class LookAhead:
    def __init__(self, attack: RandomSearch) -> None:
        self.attack = attack
        self.kept, self.gains = 0.0, 0.0

    def step(
        self,
        running: Running[T],
        advance: Callable[[Running[T]], Running[T]],
        room: int,
    ) -> Running[T]:
        """Advance each search by one step or more, in one batch of at most `room` rows."""
        most = max(1, min(int(WIDTH * self.kept / (1 + self.gains)), room // len(running)))
        left = self.attack.most_queries(running.batch) - 1 - running.state.step
        widths = left.clamp(1, most).tolist()
        before = running.rows([row for row, width in enumerate(widths) for _ in range(width)])
        ahead = [step for width in widths for step in range(width)]
        before.state.step += torch.tensor(ahead, device=before.state.step.device)
        after = advance(before)

        moved = (after.state.pixels != before.state.pixels).flatten(1).any(1)
        found = after.tracker.distance < torch.inf  # perhaps by the search's first point
        stops = (moved | found | after.tracker.over).tolist()
        asked = (after.tracker.queries - before.tracker.queries).tolist()
        last, earlier_queries = [], []
        for end, width in zip(accumulate(widths), widths, strict=True):
            last.append(next((row for row in range(end - width, end) if stops[row]), end - 1))
            earlier_queries.append(sum(asked[end - width : last[-1]]))
        self.kept = MEMORY * self.kept + sum(ahead[row] + 1 for row in last)
        self.gains = MEMORY * self.gains + sum(stops[row] for row in last)

        result = after.rows(last)
        result.tracker.queries += result.tracker.queries.new_tensor(earlier_queries)
        return result
