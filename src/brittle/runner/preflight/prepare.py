"""Checks a command against its data, its models and its folder, and then registers it there."""

import logging
from functools import partial
from pathlib import Path

import torch

from brittle.config.settings import Settings
from brittle.core.access import Access
from brittle.core.errors import BrittleError
from brittle.core.records import NOISE
from brittle.data import open_source
from brittle.data.choices import Choices
from brittle.data.columns import slices_of
from brittle.data.stream import PixelReader
from brittle.runner.cache import ModelCache
from brittle.runner.memory import retry_until_it_fits, set_up, trial_on
from brittle.runner.pictures import keeps_pictures
from brittle.runner.preflight.classes import match_labels, restricted
from brittle.runner.preflight.images import Selection, select_images
from brittle.runner.preflight.manifest import new_manifest, sliced_by
from brittle.runner.preflight.members import gone_members
from brittle.runner.preflight.models import examine, try_clean
from brittle.runner.preflight.radii import breaking_radii, spanning_radii
from brittle.runner.preflight.recheck import recheck
from brittle.runner.preflight.remedies import diagnose
from brittle.runner.preflight.shifts import open_shift, try_shift
from brittle.runner.preflight.space import (
    new_space,
    preprocessing_cost,
    stored_space,
    wanted_by,
)
from brittle.runner.progress import Display
from brittle.store.black_boxes import save_black_boxes
from brittle.store.manifest import Check, Manifest
from brittle.store.merging import (
    Fit,
    check_measurement,
    check_same,
    has_other_remedies,
    merge,
    refuse,
)
from brittle.store.run import RECORDS, RunStore
from brittle.store.superseding import supersede, supersede_model, without
from brittle.studies.context import RunContext
from brittle.studies.measurement import Measurement
from brittle.studies.plan import check_source, plan_measurements
from brittle.studies.shifts import Shifted
from brittle.studies.task import LoadedModel

logger = logging.getLogger(__name__)

AFRESH = (
    "Its stored results were made with other remedies than it needs now, so it starts afresh. "
    "They go to superseded/."
)
GONE = "Its weights file is gone, so it leaves its group. Its results go to superseded/."


def plan(settings: Settings, store: RunStore) -> list[Measurement]:
    """Plan the command's measurements. A slip in its settings is refused before anything loads."""
    if NOISE in settings.models:
        raise BrittleError(f"{NOISE!r} names the control for universal perturbations, not a model.")
    if (before := store.manifest()) is None:
        return plan_measurements(settings)
    logger.info("Resuming %s, which holds %s", store.name, ", ".join(before.measurements))
    check_same(store.name, "the seed", before.seed, settings.seed, f"pass --seed {before.seed}")
    for name, spec in settings.models.items():
        path = str(spec.model) if isinstance(spec.model, str | Path) else name
        if path in before.models and name not in before.models and path not in settings.models:
            refuse(store.name, f"that knows {name} as {path}", f"write it as {path}={path}")
    if before.data.restricted != settings.restrict_classes:
        how, way_out = ("with", "pass") if before.data.restricted else ("without", "leave out")
        refuse(store.name, f"{how} --restrict-classes", f"{way_out} that flag")
    return plan_measurements(settings, before.measurements)


def prepare(
    settings: Settings,
    measurements: list[Measurement],
    cache: ModelCache,
    device: torch.device,
    store: RunStore,
    display: Display,
) -> tuple[RunContext, list[Measurement], Selection]:
    """Check the images and try the models. Nothing is written, so a refusal leaves no trace."""
    before = store.manifest()
    gone = gone_members(settings.models, before) if before else []
    stored = without(before.measurements, gone) if before else {}
    display.status("Checking the images")
    source = open_source(settings.data, Choices.of(settings))
    check_source(source, settings)
    cache.texts.names = source.classes
    selection = select_images(source, settings, store)
    if before:
        space = stored_space(settings, source, selection.survey, before.data, store.name)
    else:
        wanted = []
        for name in reversed(settings.models):  # ends with the first model in hand
            display.status(f"Loading {name}")
            wanted.append(wanted_by(cache.get(name), settings, source, selection.survey, device))
        space = new_space(settings, source, selection.survey, wanted)

    reader = PixelReader(source, space, selection.survey.digests, selection.survey)
    context = RunContext(settings, store, reader, selection.items, stored, gone=gone)
    context.keeps_pictures = keeps_pictures(settings, store)
    sliced_by(context)
    shifts = [measurement for measurement in measurements if isinstance(measurement, Shifted)]
    for shift in shifts:
        name, key = shift.description.condition, shift.description.key
        display.status(f"Checking the images of {name}")
        context.shifts[key], its = open_shift(name, key, context, selection.bit_depth)
        selection.shifts[key] = its.entries
    _validate(measurements, context)
    cache.trial = trial_on(reader.one(selection.items[0]), device, settings.batch_size)
    chosen = before.auto_eps if before else {}
    breaking: dict[str, list[list[float]]] = {n: [] for n in settings.auto_norms if n not in chosen}
    for name in settings.models:
        display.status(f"Trying {name} on clean images")
        loaded = _try_model(name, context, cache, device, measurements)
        for shift in shifts:
            retry_until_it_fits(partial(try_shift, shift, loaded, context), loaded)
        for norm in breaking if name in context.able(Access.GRADIENTS) else ():
            display.status(f"Finding the radii at which {name} falls")
            search = partial(breaking_radii, loaded, context, norm)
            breaking[norm].append(retry_until_it_fits(search, loaded))
            del search
        del loaded  # before the next model loads
    if settings.auto_norms:
        chosen = chosen | {norm: spanning_radii(found, norm) for norm, found in breaking.items()}
        context.auto_eps = {norm: chosen[norm] for norm in settings.auto_norms}
        context.settings = settings.with_radii(context.auto_eps)
        with_radii = plan_measurements(context.settings, stored)
        named = [each for each in measurements if each.description.condition]  # which have none
        measurements = [each for each in with_radii if not each.description.condition] + named
        _validate(measurements, context)
    for measurement in measurements:
        measurement.check_models(context)
    for name, info in context.models.items():
        if info.starts_afresh:
            display.warn(f"{name}: {AFRESH}")
    for name in gone:
        display.warn(f"{name}: {GONE}")
    measurements = [m for m in measurements if not _is_left_as_it_is(m, context)]
    for measurement in measurements:
        if _fit(measurement, context) is not Fit.SAME:
            display.warn(_why_superseded(measurement, context))
    return context, measurements, selection


def _validate(measurements: list[Measurement], context: RunContext) -> None:
    """Refuse measurements that don't suit the images, or disagree with the folder's."""
    for measurement in measurements:
        measurement.set_shape(context.reader.space.shape)
        _fit(measurement, context)
    for measurement in measurements:
        measurement.validate(context)


def _fit(measurement: Measurement, context: RunContext) -> Fit:
    description = measurement.description
    if description.key not in context.stored:
        return Fit.SAME
    store, stored = context.store, context.stored[description.key]
    if description.condition and description.settings != stored.settings:
        files = store.record_files(stored.key)
        # A transform that stopped its run with an error must be free to change.
        if sum(len(store.table(file, RECORDS)) for file in files) < sum(stored.images.values()):
            return Fit.STALE
    return check_measurement(store.name, stored, description.settings)


def _is_left_as_it_is(measurement: Measurement, context: RunContext) -> bool:
    """Whether the folder has it at an older revision, and the command has nothing to add."""
    afresh = any(info.starts_afresh for info in context.models.values())
    return _fit(measurement, context) is Fit.OLDER and not (
        afresh or any(measurement.tasks(context))
    )


def _why_superseded(measurement: Measurement, context: RunContext) -> str:
    old, new = context.stored[measurement.description.key], measurement.description
    cause = f"was begun at revision {old.revision}, and can't go on at revision {new.revision}"
    if old.is_own:
        cause = "was begun with code that may have changed since"
    return f"{new.heading} {cause}, so it starts afresh. Its earlier results go to superseded/."


def _try_model(
    name: str,
    context: RunContext,
    cache: ModelCache,
    device: torch.device,
    measurements: list[Measurement],
) -> LoadedModel:
    reader, settings, clean = context.reader, context.settings, measurements[0]
    loaded = set_up(cache.get(name), reader.space.shape, device, settings.batch_size)
    labels = retry_until_it_fits(lambda: match_labels(loaded, context), loaded)
    kept = labels.used if settings.restrict_classes else ()
    if settings.restrict_classes:
        loaded, labels = restricted(loaded, labels, cache), labels.restricted()
    for measurement in measurements:
        measurement.try_model(loaded, context)
    fingerprint, before = cache.fingerprints[name], context.store.manifest()
    diagnosis = retry_until_it_fits(partial(diagnose, loaded, context, loaded.batch_size), loaded)
    size = settings.batch_size and loaded.batch_size  # which a lack of memory may have lowered
    loaded = set_up(loaded.module, reader.space.shape, device, size, diagnosis.remedies)
    info = retry_until_it_fits(
        lambda: examine(loaded, context, labels, fingerprint, diagnosis), loaded
    )
    context.models[name], info.kept = info, kept
    info.entry.checks += [
        Check(name="model", of_gradient=False, **finding._asdict())
        for finding in loaded.module.findings
    ]
    if before and name in before.models:
        info.starts_afresh = has_other_remedies(before.models[name], info.entry)
        info.entry.preprocessing_cost = before.models[name].preprocessing_cost
        info.entry.own_clean = before.models[name].own_clean
    retry_until_it_fits(lambda: recheck(loaded, context, clean), loaded)
    retry_until_it_fits(lambda: try_clean(loaded, context, clean), loaded)
    if info.first_records or not info.entry.own_clean:
        cost = retry_until_it_fits(lambda: preprocessing_cost(loaded, context), loaded)
        info.entry.preprocessing_cost, info.entry.own_clean = cost
    info.entry.batch_size = loaded.batch_size
    return loaded


def register(
    context: RunContext, measurements: list[Measurement], selection: Selection
) -> Manifest:
    """Write run.json and the image list, which must be on disk before any record of theirs."""
    store, now = context.store, new_manifest(context, measurements, selection)
    for measurement in measurements:
        key = measurement.description.key
        if _fit(measurement, context) is not Fit.SAME:
            supersede(store, context.stored[key])
            now.measurements[key].notes.append(_why_superseded(measurement, context))
        measurement.make_room(context)
    before = store.manifest()
    if before:
        afresh = [name for name, info in context.models.items() if info.starts_afresh]
        for name in (*afresh, *context.gone):
            supersede_model(store, before, name)
        before.models = {n: entry for n, entry in before.models.items() if n not in context.gone}
    manifest = merge(before, now)
    for item in context.items:  # an image that was skipped before may have been mended
        manifest.data.skipped.pop(item.id, None)
    few_valued = before.data.few_valued if before else []
    asked = {*manifest.by, *store.columns()}.difference(few_valued) | {*manifest.by}
    slices, few = slices_of(context.reader.source.columns, asked)
    manifest.data.few_valued = [*few, *(name for name in few_valued if name not in slices)]
    store.save_manifest(manifest)
    store.save_images(selection.entries)
    for key, entries in selection.shifts.items():
        store.save_images(entries, key)
    store.save_columns(slices)
    store.save_class_names({n: list(m.labels.class_names) for n, m in context.models.items()})
    save_black_boxes(store, {n: m.black_box for n, m in context.models.items() if m.black_box})
    for name, model in context.models.items():
        if model.first_records:
            store.append(name, measurements[0].description.key, 0, model.first_records)
    return manifest
