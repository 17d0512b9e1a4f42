"""Stores the pictures that images.html shows, so that the page needs no data to be rebuilt."""

from collections.abc import Sequence

from brittle.analysis.analyse import Analysis
from brittle.analysis.failures import shown_failures
from brittle.analysis.mistakes import differing_images
from brittle.store.pictures import jpeg, picture_file
from brittle.store.thumbnails import add_thumbnails, stored_thumbnails
from brittle.studies.context import RunContext
from brittle.studies.measurement import Measurement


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
