"""The paper's Figure 4, accuracy under frequency filters, and the spectra of perturbations."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated

from pydantic import Field, NonNegativeInt

from brittle.attacks.basic_pgd import BasicPGD
from brittle.attacks.search import Plan, Result, Results, Search
from brittle.config.options import Commas, Options
from brittle.core.access import Access
from brittle.core.radii import format_radius, parse_radii
from brittle.core.records import Description, ImageResult, Status
from brittle.distortions.frequency import filtered
from brittle.distortions.spectrum import Filter, coarse_spectrum
from brittle.engine.rows import Image
from brittle.studies.base import Study, StudyConfig
from brittle.studies.context import RunContext
from brittle.studies.measurement import Measurement, Shape, ShapedConditions
from brittle.studies.outcomes import to_record
from brittle.studies.perturbed import Distortion
from brittle.studies.searches import run_plans
from brittle.studies.task import LoadedModel, Sample, Task

# Of the image's side. What a high-pass leaves is already little when it starts low.
SHARES = {
    "low_pass": (1 / 16, 1 / 8, 3 / 16, 1 / 4, 3 / 8, 1 / 2, 3 / 4, 1),
    "high_pass": (0, 1 / 56, 1 / 28, 1 / 16, 1 / 8, 3 / 16, 1 / 4, 1 / 2),
    "corner_pass": (1 / 2, 3 / 4, 13 / 16, 7 / 8, 15 / 16, 27 / 28, 55 / 56, 1),
}


class FrequencyOptions(Options):
    filters: Annotated[tuple[Filter, ...], Commas] = Field(
        ("low_pass", "high_pass"),
        min_length=1,
        description="of low_pass, high_pass and corner_pass",
    )
    bandwidths: Annotated[tuple[NonNegativeInt, ...], Commas] = Field(
        (), description="full widths in cycles an image; none gives eight that suit its size"
    )
    spectrum_steps: int = Field(
        10, ge=0, description="PGD steps behind the spectra; 0 for no spectra"
    )
    spectrum_eps: str | float = Field("1/255", description="their L∞ radius")


class FrequencyStudy(Study):
    summary = "Accuracy under low-pass and high-pass filters, and the spectrum of PGD's changes."
    options = FrequencyOptions

    def measurements(self, config: StudyConfig) -> list[Measurement]:
        options = FrequencyOptions.read(config.options, "frequency.")
        description = Description(
            study="frequency",
            kind="frequency",
            title="Frequency filters",
            method="A low-pass keeps a central square of the spectrum; a high-pass removes one. "
            "A model that stays accurate under narrow low-passes leans on low frequencies.",
        )
        passes = len(options.filters) * len(options.bandwidths or SHARES["low_pass"])
        filters = Filters(description=description, passes=passes, options=options)
        return [filters, _spectrum(options)] if options.spectrum_steps else [filters]


@dataclass(kw_only=True)
class Filters(ShapedConditions):
    options: FrequencyOptions

    def set_shape(self, shape: Shape) -> None:
        side, conditions = max(shape[1:]), {}
        for kind in self.options.filters:
            usual = (2 * round(share * side / 2 + 1e-9) for share in SHARES[kind])
            for width in sorted(self.options.bandwidths or usual):
                conditions[f"{kind}/{width}"] = _filter(kind, width)
        self.description.settings["filters"] = list(conditions)
        self.use(conditions)


def _filter(kind: str, bandwidth: int) -> Distortion:
    return lambda _items, pixels, _seeds: filtered(pixels, kind, bandwidth)


def _spectrum(options: FrequencyOptions) -> Measurement:
    radius, steps = parse_radii(options.spectrum_eps, "linf")[-1], options.spectrum_steps
    attack = BasicPGD.read({"steps": steps})
    description = Description(
        study="frequency",
        norm="linf",
        kind="spectrum",
        title="Spectrum of perturbations",
        method=f"Where the energy of {steps} PGD steps at {format_radius(radius, 'linf')} lies, "
        "averaged over all images. Low frequencies are in the middle.",
        settings={"spectrum_eps": radius, "spectrum_steps": steps},
    )
    return Spectrum(
        description=description,
        run=partial(_measure_spectra, attack, radius),
        passes=attack.passes(),
        needs=Access.GRADIENTS,
        half_precision_epsilons=[radius],
    )


class Spectrum(Measurement):
    def models(self, context: RunContext) -> list[str]:
        """A model without gradients gets the filters, and no spectrum."""
        return context.able(self.needs)


def _measure_spectra(
    attack: BasicPGD, eps: float, loaded: LoadedModel, task: Task
) -> Iterator[list[ImageResult]]:
    def plan(_sample: Sample, _image: Image) -> Plan[Results]:
        (result,) = yield [Search(attack, eps, stop_early=False)]
        return {eps: result}

    def record(sample: Sample, image: Image, results: Results) -> ImageResult:
        result = Result(Status.NUMERICAL_FAILURE) if sample.label is None else results[eps]
        made = replace(to_record(task, sample, eps, result), condition="spectrum", attack="")
        if result.pixels is not None:
            change = result.pixels.cpu() - image.pixels
            made.spectrum = coarse_spectrum(change[None].numpy()).flatten().tolist()
        return ImageResult([made])

    return run_plans(loaded, replace(task, export=None), True, plan, record)
