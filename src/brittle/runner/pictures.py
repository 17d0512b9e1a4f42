"""Stores the pictures that images.html shows, so that the page needs no data to be rebuilt."""

from collections.abc import Sequence

from brittle.analysis.analyse import Analysis
from brittle.analysis.failures import shown_failures
from brittle.analysis.mistakes import differing_images
from brittle.config.settings import Settings
from brittle.core.errors import BrittleError
from brittle.store import thumbnails
from brittle.store.merging import refuse
from brittle.store.pictures import PICTURED, jpeg, picture_file
from brittle.store.run import RunStore
from brittle.store.thumbnails import add_thumbnails, stored_thumbnails
from brittle.studies.context import RunContext
from brittle.studies.measurement import Measurement


def keeps_pictures(settings: Settings, store: RunStore) -> bool:
    """Whether the command may store pictures. A folder that began with none never gets any."""
    before = store.manifest()
    if not (settings.no_pictures or (before and not before.pictures)):
        return bool(settings.out)
    if settings.export:
        raise BrittleError("--export saves pictures, and this run has --no-pictures. Choose one.")
    held = [f"{folder}/" for folder in PICTURED if store.files.list(folder, deep=True)]
    if held := held + [name for name in [thumbnails.FILE] if store.files.has(name)]:
        refuse(store.name, "that has stored pictures", f"delete {', '.join(held)} from it")
    return False


def save_pictures(
    analysis: Analysis, context: RunContext, measurements: Sequence[Measurement]
) -> None:
    store, items = context.store, {item.id: item for item in context.items}
    pictured = {differing.image for differing in differing_images(analysis)}
    if lacking := sorted(pictured & items.keys() - stored_thumbnails(store).keys()):
        add_thumbnails(
            store, {image: context.reader.one(items[image]).numpy() for image in lacking}
        )

    by_key = {measurement.description.key: measurement for measurement in measurements}
    shifted = {key: {item.id: item for item in its.items} for key, its in context.shifts.items()}
    for failure in shown_failures(analysis).itertuples():
        item = shifted.get(failure.key, items).get(failure.image)
        if item is None:  # it is beyond this command's --limit
            continue
        if failure.clean_picture and not store.files.has(failure.clean_picture):
            store.files.write(failure.clean_picture, jpeg(context.reader.one(item).numpy()))
        name = picture_file(failure.key, failure.image, failure.condition)
        if name == failure.picture and failure.key in by_key and not store.files.has(name):
            pixels = by_key[failure.key].pixels(context, item, failure.condition)
            store.files.write(name, jpeg(pixels.numpy()))
