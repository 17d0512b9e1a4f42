"""`brittle paper`: the paper's experiments as ordinary runs, in one folder."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from brittle.config.settings import Settings
from brittle.core.errors import BrittleError
from brittle.models import alias_of, load_model
from brittle.paper.estimate import part_seconds, seconds_a_pass
from brittle.paper.evidence import TOY, PaperRecord, read_paper, save_paper
from brittle.paper.plan import TABLES, Part, Plan, paper_protocol
from brittle.paper.sharing import Job, share_time
from brittle.paper.toy.experiment import estimate_seconds, run_toy
from brittle.paper.toy.settings import ToySettings
from brittle.runner.budget import TooLittleTime
from brittle.runner.comparison import run_comparison
from brittle.runner.progress import Display, duration
from brittle.store.files import DiskFiles, locked
from brittle.store.merging import refuse
from brittle.store.run import RunStore

FEWEST_IMAGES = 5  # that a table is worth starting for
REPORTING = 30  # seconds that --time keeps for the page


def run_paper(plan: Plan, settings: Settings, out: Path, started: float) -> list[str]:
    """Return the tables that didn't fit in --time, which counts from `started`."""
    store = RunStore(DiskFiles(out), str(out))
    if (manifest := store.manifest()) and manifest.looks:  # which refuses a folder of other files
        refuse(store.name, "with --until-decided, and the claims take a fixed number of images")
    record = PaperRecord(protocol=paper_protocol(), one_recipe=plan.one_recipe)
    if before := read_paper(store):
        record.unavailable = before.unavailable
        record.one_recipe = plan.one_recipe if plan.parts else before.one_recipe
    missing = _unavailable(settings) if plan.parts else {}
    record.unavailable |= missing
    models = {name: spec for name, spec in settings.models.items() if name not in missing}
    if not models and not plan.toy:
        raise BrittleError("\n".join(["None of the models can be had.", *missing.values()]))

    def save() -> None:
        with locked(out):
            save_paper(store, record)

    def run_part(part: Part, seconds: float | None) -> None:
        here = part.settings.model_copy(update={"out": out / part.folder, "time": seconds})
        run_comparison(here, progress=True, report=bool(part.folder))
        save()

    def run_the_toy(toy: ToySettings, seconds: float | None) -> None:
        if seconds and seconds < (needed := estimate_seconds(toy)):
            raise TooLittleTime(
                f"The toy experiment takes about {duration(needed)}. Give a longer --time."
            )
        run_toy(toy, out / TOY, settings.seed, settings.device, progress=True)
        save()

    parts = [
        replace(part, settings=part.settings.model_copy(update={"models": its}))
        for part in plan.parts
        if (its := {name: spec for name, spec in part.settings.models.items() if name in models})
    ]
    try:
        if not settings.time:
            for part in parts:
                run_part(part, None)
            if plan.toy:
                run_the_toy(plan.toy, None)
            return []
        each = seconds_a_pass(settings.model_copy(update={"models": models})) if parts else {}
        jobs = [_job(part, each, partial(run_part, part)) for part in parts]
        if toy := plan.toy:
            seconds = estimate_seconds(toy)
            jobs.append(Job(TABLES["toy"], seconds, seconds, partial(run_the_toy, toy)))
        return share_time(jobs, started + settings.time - min(settings.time / 4, REPORTING))
    except KeyboardInterrupt:  # but a refused command must leave the folder as it was
        save()
        raise


def _job(part: Part, each: Mapping[str, float], run: Callable[[float], None]) -> Job:
    few = min(FEWEST_IMAGES, part.settings.limit or FEWEST_IMAGES)
    least = part_seconds(part.settings.model_copy(update={"limit": few}), each)
    return Job(part.title, least, part_seconds(part.settings, each), run)


def _unavailable(settings: Settings) -> dict[str, str]:
    """Find which of the paper's checkpoints can't be loaded, and why."""
    missing = {}
    with Display(True) as display:
        for name, spec in settings.models.items():
            if alias_of(spec) and not spec.weights:
                display.status(f"Fetching {name}")
                try:
                    load_model(name, spec)
                except BrittleError as error:
                    missing[name] = str(error)
                    display.console.print(f"{error} It is left out.", soft_wrap=True)
    return missing
