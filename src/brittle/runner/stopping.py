"""Decides when a run that grows in blocks stops: at its verdict, its time or its last image."""

from collections.abc import Sequence

from brittle.analysis.analyse import analyse
from brittle.analysis.looks import MARGIN, next_look
from brittle.analysis.ranking import headline_contests
from brittle.config.settings import Settings
from brittle.core.records import SHIFTS
from brittle.runner.blocks import Blocks, fewest_images
from brittle.runner.budget import Budget
from brittle.runner.preflight.readings import TRIAL_IMAGES
from brittle.store.manifest import Looks, Manifest
from brittle.store.run import RunStore
from brittle.studies.context import RunContext
from brittle.studies.measurement import Measurement

FEWEST_CHECKED, SECONDS_A_CHECKED_IMAGE = 16, 3


def images_to_check(settings: Settings, planned: Sequence[Measurement], store: RunStore) -> int:
    """How many images the first checks take. Others are read and fetched only when needed."""
    count = TRIAL_IMAGES
    if settings.time:
        count = min(count, max(FEWEST_CHECKED, int(settings.time / SECONDS_A_CHECKED_IMAGE)))
    count = max(count, _held(store.manifest()) + 1, fewest_images(planned))
    return min(count, settings.limit or count)


def run_in_blocks(blocks: Blocks, budget: Budget | None) -> None:
    context, settings = blocks.checked, blocks.checked.settings
    target = blocks.total
    if budget:
        budget.refuse_a_long_fit(blocks)
    if settings.until_decided:
        # The images that the folder has already make the first look.
        first = max(next_look(0), _held(context.store.manifest()))
        target = min(max(first, fewest_images(blocks.measurements)), blocks.total)
    blocks.take_stock()
    if settings.until_decided:
        _start_looking(context)
    while True:
        if budget:
            budget.grow(blocks, target)
        else:
            blocks.run(target)
        note_look(blocks.finish(), blocks.measurements, blocks.checked)
        if ending := _ending(blocks, target):
            blocks.display.say(ending)
            return
        target = min(next_look(blocks.done), blocks.total)


def _ending(blocks: Blocks, target: int) -> str:
    """Why the run stops here, if it does."""
    images = f"{blocks.done:,} of {blocks.total:,} images"
    if blocks.checked.settings.until_decided and blocks.done >= target:
        contests = headline_contests(analyse(blocks.checked.store))
        undecided = [contest for contest in contests if contest.open_pairs]
        if not undecided:
            return f"No comparison needs more than these {images}."
        most = max(blocks.available(contest.result.description.key) for contest in undecided)
        if blocks.done >= min(most, blocks.total):
            return "The images ran out before every comparison was decided."
        pairs = sum(contest.open_pairs for contest in undecided)
        blocks.display.say(f"Comparisons that are still open after {images}: {pairs}.")
        return ""
    if blocks.done < blocks.total:
        return f"The time is up after {images}. The same command goes on from there."
    return f"All {blocks.total:,} images are done."


def _held(manifest: Manifest | None) -> int:
    entries = manifest.measurements.values() if manifest else ()
    return max((count for entry in entries for count in entry.images.values()), default=0)


def _start_looking(context: RunContext) -> None:
    if manifest := context.store.manifest():
        looks = manifest.looks = manifest.looks or Looks(margin=MARGIN)
        looks.margin = context.settings.margin or looks.margin
        context.store.save_manifest(manifest)


def note_look(manifest: Manifest, measurements: Sequence[Measurement], context: RunContext) -> None:
    """Once a folder has looks, any command that ends on another number of images is one more."""
    if manifest.looks is None:
        return
    entries = [manifest.measurements[each.description.key] for each in measurements]
    of_shifts = [min(entry.images.values()) for entry in entries if entry.study == SHIFTS]
    own = [n for entry in entries if entry.study != SHIFTS for n in entry.images.values()]
    if (count := max([min(own), *of_shifts])) not in manifest.looks.images:
        manifest.looks.images.append(count)
        context.store.save_manifest(manifest)
