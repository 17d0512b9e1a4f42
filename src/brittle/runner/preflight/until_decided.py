"""Refuses `--until-decided` where more images could never bring a verdict."""

from collections.abc import Sequence

from brittle.config.settings import Settings
from brittle.core.errors import BrittleError, some_of
from brittle.runner.preflight.members import gone_members
from brittle.store.merging import refuse
from brittle.store.run import PAPER_FILE, RunStore
from brittle.store.superseding import without
from brittle.studies.measurement import Measurement


def check_until_decided(
    settings: Settings, planned: Sequence[Measurement], store: RunStore
) -> None:
    if not settings.until_decided:
        return
    if store.files.has(PAPER_FILE):
        refuse(store.name, "of brittle paper, whose claims take a fixed number of images")
    # The verdict is on the images that all of a folder's models and studies share.
    if before := store.manifest():
        stored = without(before.measurements, gone_members(settings.models, before))
        models = {model for entry in stored.values() for model in entry.images}
        keys = {measurement.description.key for measurement in planned}
        others = sorted(models - settings.models.keys())
        if others := others + [entry.heading for key, entry in stored.items() if key not in keys]:
            difference = f"whose verdict also rests on {some_of(others)}"
            refuse(store.name, difference, "give --until-decided all its models and studies")
    if len(settings.models) < 2:
        raise BrittleError("--until-decided compares models, so give it two or more.")
