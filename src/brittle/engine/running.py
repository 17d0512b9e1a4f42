"""Searches under way, a row each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

import torch

from brittle.attacks.base import Batch, State
from brittle.engine.oracle import AttackTracker
from brittle.engine.rows import join, take

Owner = TypeVar("Owner")


@dataclass
class Running(Generic[Owner]):
    owners: list[Owner]
    batch: Batch
    state: State
    tracker: AttackTracker

    def __len__(self) -> int:
        return len(self.owners)

    def rows(self, rows: Sequence[int]) -> Self:
        index = torch.tensor(rows, dtype=torch.long, device=self.batch.clean.device)
        parts = take(self.batch, index), take(self.state, index), take(self.tracker, index)
        return type(self)([self.owners[row] for row in rows], *parts)

    @classmethod
    def joined(cls, groups: Sequence[Self]) -> Self:
        if len(groups) == 1:
            return groups[0]
        return cls(
            [owner for group in groups for owner in group.owners],
            join([group.batch for group in groups]),
            join([group.state for group in groups]),
            join([group.tracker for group in groups]),
        )
