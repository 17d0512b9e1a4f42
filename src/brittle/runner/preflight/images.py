"""Decides which images a command works on, and makes sure that each can be read."""

import hashlib
import json
from dataclasses import dataclass, field

from brittle.config.settings import Settings
from brittle.core.errors import BrittleError, some_of
from brittle.data.choices import ALL
from brittle.data.depth import Depth
from brittle.data.source import Item, Source
from brittle.data.stream import Survey, survey
from brittle.store.merging import check_images, check_same, refuse
from brittle.store.run import ImageEntry, RunStore

DEPTH_IMAGES = 100  # that the bit depth is learnt from, whatever the limit


@dataclass(frozen=True)
class Selection:
    items: list[Item]  # this command's: always the start of `entries`
    entries: list[ImageEntry]  # the whole run's
    survey: Survey
    bit_depth: int | None
    shifts: dict[str, list[ImageEntry]] = field(default_factory=dict)  # by their keys

    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(self.entries).encode()).hexdigest()


def select_images(
    source: Source, settings: Settings, store: RunStore, shift: str = ""
) -> Selection:
    """`shift` is the key of the measurement whose own images these are, if they are a shift's."""
    stored = store.images(shift)
    if not stored and (store.record_files(shift) if shift else store.files.list("records")):
        gone = f"shifts/{shift}" if shift else "images"
        refuse(store.name, f"whose {gone}.parquet is gone, so its records can't be checked")
    known = {entry.image: entry.digest for entry in stored}
    source.keep_ids(known)
    by_id = {item.id: item for item in source.items}
    if others := [image for image in known if image in source.other_splits]:
        difference = f"on rows of another split than is read now ({some_of(others, 3)})"
        way_out = f"give the --split that it began with, or --split {ALL} if it read every row"
        refuse(store.name, difference, way_out)
    check_images(store.name, stored, [_entry(by_id[i], known[i]) for i in known if i in by_id])

    bit_depth = _set_depth(source, settings, store, [by_id[image] for image in known])
    order = source.shuffled(settings.seed)
    asked = order[: settings.limit]
    new = [item for item in asked if item.id not in known]
    found = survey(source, new)
    if bit_depth is None and source.depth.brightest is not None:
        survey(source, order[len(asked) : DEPTH_IMAGES])
        source.depth.settle(is_array=source.kind == "arrays")
        bit_depth = source.depth.bits
    # New images go to the end of the run's order, and a command works on a start of that order.
    count = len(asked) - len(found.unreadable)
    reach = min(count, len(stored))
    old = [by_id[entry.image] for entry in stored[:reach]]
    source.fetch(old)
    found.digests |= {item.id: _digest(source, item) for item in old}
    items = old + new
    if items and not found.digests:
        cause = next(iter(found.unreadable.values()))
        hint = " A sheet's paths start from its own folder." if "sheet" in source.kind else ""
        raise BrittleError(
            f"None of the images in {source.name} can be read. The first is {items[0].place}: "
            f"{cause}.{hint}"
        )
    if found.unreadable and not settings.skip_unreadable:
        causes = [f"{name}: {cause}" for name, cause in found.unreadable.items()]
        listing = some_of(causes, 20, "\n  ")
        raise BrittleError(
            f"{len(causes)} of {len(items)} images can't be read:\n  {listing}\n"
            "Mend or remove them, or pass --skip-unreadable to leave them out for every model."
        )
    items = [item for item in items if item.id in found.digests][:count]
    entries = [_entry(item, found.digests[item.id]) for item in items]
    check_images(store.name, stored[:reach], entries)
    return Selection(items, entries + stored[len(entries) :], found, bit_depth)


def _set_depth(
    source: Source, settings: Settings, store: RunStore, stored: list[Item]
) -> int | None:
    """Give the source the folder's bit depth or the user's, and return it if there is one."""
    manifest, given = store.manifest(), settings.bit_depth
    bits = manifest.data.bit_depth if manifest else None
    if given and bits:
        check_same(store.name, "the bit depth", bits, given, "leave out --bit-depth")
    source.depth = Depth(bits or given or 16)
    if manifest and manifest.data.depth_unchecked:
        survey(source, stored)
        if declared := source.depth.declared:
            refuse(store.name, f"that read its {declared}-bit files as {bits}-bit, too dark")
    return bits or given


def _digest(source: Source, item: Item) -> str:
    try:
        return source.digest(item)
    except (OSError, ValueError):
        return "gone"


def _entry(item: Item, digest: str) -> ImageEntry:
    return ImageEntry(item.id, None if item.label is None else str(item.label), digest)
