"""The average spectrum of each model's perturbations."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from brittle.analysis.curves import complete, finished
from brittle.analysis.records import Records
from brittle.analysis.statistics import mean_interval
from brittle.analysis.summary import Row, Value, row
from brittle.store.manifest import MeasurementEntry


@dataclass(frozen=True)
class Spectra:
    description: MeasurementEntry
    models: dict[str, NDArray[np.float32]]  # images × bins × bins of shares of energy
    done: dict[str, int]

    def joined(self, members: Mapping[str, Sequence[str]]) -> "Spectra":
        """Join the spectra of each group's members."""
        models = {
            group: np.concatenate([self.models[member] for member in its])
            for group, its in members.items()
            if set(its) <= self.models.keys()
        }
        return Spectra(self.description, models, {})

    def rows(self) -> Iterator[Row]:
        for model, spectra in self.models.items():
            bins = spectra.shape[1]
            outer = np.abs(np.arange(bins) - bins // 2) > bins / 4
            shares = spectra[:, outer[:, None] | outer].sum(1, dtype=float)
            low, high = mean_interval(shares)
            value = Value("high_frequency_share", shares.mean(), low, min(high, 1), len(shares))
            yield row(
                self.description,
                model,
                value,
                self.description.settings["spectrum_eps"],
                "spectrum",
            )


def spectra_of(entry: MeasurementEntry, records: Records, order: pd.Index) -> Spectra:
    spectra = Spectra(entry, {}, {})
    for model, rows in records.by_model(entry):
        spectra.done[model] = len(finished(order, complete(entry, rows)))
        if kept := [flat for flat in rows.spectrum.dropna() if flat.any()]:
            bins = math.isqrt(len(kept[0]))
            spectra.models[model] = np.stack(kept).reshape(-1, bins, bins)
    return spectra
