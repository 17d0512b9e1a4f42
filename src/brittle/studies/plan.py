"""Turns a command's settings into its measurements, and refuses a slip in them."""

import re
from collections.abc import Mapping
from itertools import chain, starmap

from brittle.attacks import OWN_NORM
from brittle.attacks.base import Attack
from brittle.attacks.own import OwnAttack
from brittle.config.settings import Settings
from brittle.core.errors import BrittleError, did_you_mean
from brittle.core.fingerprints import code_fingerprint
from brittle.core.radii import NORMS, parse_radii
from brittle.core.records import CERTIFY, SHIFTS, TRANSFORMS
from brittle.data.source import Source
from brittle.store.manifest import MeasurementEntry
from brittle.studies import PRESETS, STUDIES
from brittle.studies.attack import AttackStudy
from brittle.studies.base import Study, StudyConfig
from brittle.studies.certify import SHARED_WITH_STRONG
from brittle.studies.measurement import Measurement
from brittle.studies.pgd import QUICK
from brittle.studies.shifts import shift_measurement
from brittle.studies.transforms import transform_measurement

RESERVED = {*STUDIES, *PRESETS, QUICK, "worst_case", "union", "spatial_fill", "toy", "paper"}
RESERVED |= {TRANSFORMS, SHIFTS}
PGD_CONTROLS = {"restarts", "step_size", "loss"}  # with any of these, a preset's PGD is not quick
OWN_NAME = re.compile(r"[a-z][a-z0-9_]{0,39}")  # it becomes part of file names


def check_source(source: Source, settings: Settings) -> None:
    for name in STUDIES.keys() & _study_names(settings):
        STUDIES[name].check_source(source, settings)


def plan_measurements(
    settings: Settings, stored: Mapping[str, MeasurementEntry] | None = None
) -> list[Measurement]:
    """The run's measurements, `clean` first. `stored` has those that its folder holds."""
    for norm in settings.auto_norms:
        if NORMS[norm].meaning:
            raise BrittleError(f"--eps auto doesn't choose for {norm}. Give its radii.")
    # Any radius serves to check the rest, until the models have been tried.
    settings = settings.with_radii(dict.fromkeys(settings.auto_norms, 0))
    studies, names = STUDIES | _own_studies(settings), _study_names(settings)
    own_norms = OWN_NORM | {CERTIFY: "l2"}  # it runs alone only if every model is smoothed
    alone = len(names) == 2 and names[1] in own_norms
    if alone and "norm" not in settings.model_fields_set:  # --eps can be in only one norm
        settings = settings.model_copy(update={"norm": own_norms[names[1]]})
    if CERTIFY in names and "strong" in names:
        settings = _with_shared_radii(settings)
    for name in (*names, *settings.study_settings):
        if name == "toy":
            raise BrittleError("The toy trains its own models: run `brittle paper --study toy`.")
        if name == QUICK:
            raise BrittleError(
                f"{QUICK} names only the records of quick PGD. Run it with --study quick or --set "
                "pgd.quick=true, and give its settings as in --set pgd.steps=50."
            )
        if name not in studies:
            raise BrittleError(
                f"There is no study {name!r}.{did_you_mean(name, [*studies, *PRESETS])} "
                f"The studies are {', '.join(studies)}; `brittle list` describes them."
            )
    # Settings of a study that doesn't run are checked too, so that a slip in them shows now.
    chosen = {
        name: dict(settings.study_settings.get(name, {}))
        for name in (*names, *settings.study_settings)
    }
    by_a_preset = "pgd" in names and "pgd" not in map(str.casefold, settings.studies)
    if by_a_preset and settings.protocol != "paper" and not PGD_CONTROLS & chosen["pgd"].keys():
        chosen["pgd"].setdefault("quick", True)
    idle = settings.model_copy(update={"target": "", "norm": "linf", "eps": None, "threats": {}})
    planned = {
        name: _in_each_norm(
            studies[name],
            StudyConfig(settings if name in names else idle, its, stored or {}),
        )
        for name, its in chosen.items()
    }
    measurements = [measurement for name in names for measurement in planned[name]]
    for name in names:
        for measurement in planned[name]:
            measurement.description.settings.setdefault("revision", studies[name].revision)
    _check_smoothed_models(settings, measurements)
    own = [*starmap(transform_measurement, settings.transforms.items())]
    own += map(shift_measurement, settings.shifts)
    keys = {measurement.description.key for measurement in measurements}
    for quick in (m for m in measurements if m.description.study == QUICK):
        quick.keep_starts = f"strong-{quick.description.norm}" in keys
    for each in settings.in_each_norm():
        _check_radii_are_used(each, measurements)
    if settings.target and not any(m.description.target for m in measurements):
        raise BrittleError("--target reaches no attack of this run. Leave it out, or add one.")
    described = [*(m.description for m in measurements), *(stored or {}).values()]
    is_used = any(each.settings.get("export") == settings.export for each in described)
    if settings.export and len(measurements + own) > 1 and not is_used:
        raise BrittleError(
            "--export saves the examples of attacks such as fgsm, pgd and strong, and this run has "
            "none. Leave it out: images.html shows the images that the models got wrong."
        )
    return measurements + own


def _with_shared_radii(settings: Settings) -> Settings:
    """Give `certify` and `strong` each other's norm and radii, where only one has its own."""
    pair, options, file_eps = (CERTIFY, "strong"), dict(settings.study_settings), settings.file_eps
    for name, other in (pair, pair[::-1]):
        shared = {k: v for k, v in options.get(other, {}).items() if k in SHARED_WITH_STRONG}
        options[name] = shared | options.get(name, {})
        if other in file_eps:
            file_eps = {name: file_eps[other]} | file_eps
    return settings.model_copy(update={"study_settings": options, "file_eps": file_eps})


def _check_smoothed_models(settings: Settings, measurements: list[Measurement]) -> None:
    """Attacks leave smoothed models to `certify`. Refuse a run in which they can't."""
    smoothed = [name for name, spec in settings.models.items() if spec.smoothing]
    described = [m.description for m in measurements]
    has_both = len(smoothed) < len(settings.models) and any(d.study == CERTIFY for d in described)
    for each in described if smoothed else ():
        is_attack = (each.norm or each.kind == "spectrum") and each.study != CERTIFY
        if is_attack and not (has_both and each.kind in ("radius", "distance", "classwise")):
            raise BrittleError(
                f"{smoothed[0]} is smoothed, so its answer is a vote under noise, which the study "
                f"{each.set_as} can't attack. Run it with --study certify --norm l2, or leave out "
                "its option 'smoothing'."
            )


def _in_each_norm(study: Study, config: StudyConfig) -> list[Measurement]:
    """The study in each of the run's norms that it works in, or else once, in its own."""
    each = {
        run.norm: study.measurements(config._replace(run=run)) for run in config.run.in_each_norm()
    }
    fitting = [found for norm, found in each.items() if found[0].description.norm == norm]
    if len(fitting) < 2:
        return fitting[0] if fitting else each[config.run.norm]
    name = next(iter(each.values()))[0].description.set_as
    unnamed = None in config.run.radii.values()  # those norms would take the file's radii
    if "eps" in config.options or (unnamed and name in config.run.file_eps):
        raise BrittleError(
            f"{name}.eps can't be in several norms at once. Give the radii as in "
            "--eps linf=8/255,l2=0.5."
        )
    if config.options.get("step_size"):
        raise BrittleError(
            f"{name}.step_size can't be in several norms at once. Give {name}.travel, which is "
            "in radii, or run each norm in a command of its own."
        )
    return list(chain(*fitting))


def _check_radii_are_used(settings: Settings, measurements: list[Measurement]) -> None:
    norms = {m.description.norm for m in measurements if m.follows_eps}
    if settings.threats and settings.norm not in {m.description.norm for m in measurements}:
        raise BrittleError(f"No study of this run works in {settings.norm}. Add one with --study.")
    if settings.eps is None:
        return
    if norms and settings.norm not in norms:
        raise BrittleError(
            f"--eps gives radii in {settings.norm}, but no study of this run works in that "
            f"norm. Add --norm {min(norms)}."
        )
    if not norms and len(measurements) > 1:
        raise BrittleError(
            "--eps reaches no study of this run. Leave it out, or use a study's own setting, "
            "such as --set bandits.eps=5."
        )
    parse_radii(settings.eps, settings.norm)


def _study_names(settings: Settings) -> list[str]:
    if "studies" in settings.model_fields_set:
        named = [name.casefold() for name in settings.studies if name not in settings.attacks]
    else:
        named = [norm for norm in settings.radii if NORMS[norm].meaning]  # patch and spatial
        if len(named) < len(settings.radii):
            # The built-in sample is a first look, and the paper has no strong study.
            is_quick = settings.protocol == "paper" or settings.data is None
            named.insert(0, "quick" if is_quick else "default")
    asked = [study for name in named for study in PRESETS.get(name, [name])]
    if CERTIFY in asked and not all(spec.smoothing for spec in settings.models.values()):
        asked.insert(asked.index(CERTIFY), "strong")  # attack first, and prove the survivors
    return list(dict.fromkeys(["clean", *asked, *settings.attacks]))


def _own_studies(settings: Settings) -> dict[str, Study]:
    studies: dict[str, Study] = {}
    for name, attack in settings.attacks.items():
        if name in RESERVED or not OWN_NAME.fullmatch(name):
            raise BrittleError(
                f"{name!r} can't name your attack. Use lower-case letters, digits and _, and no "
                "name of a built-in study."
            )
        if isinstance(attack, type) and issubclass(attack, Attack):
            if missing := ", ".join(sorted(attack.__abstractmethods__)):
                raise BrittleError(f"The attack {name!r} must define {missing}.")
            if taken := attack.model_fields.keys() & {"eps", "protocol", "export", "code"}:
                raise BrittleError(
                    f"The attack {name!r} can't have a field {min(taken)!r}. Rename it."
                )
            study = AttackStudy(name, attack)
        elif callable(attack):
            study = AttackStudy(name, OwnAttack, title=name, name=name, function=attack)
        else:
            raise BrittleError(
                f"The attack {name!r} must be a function or a class, not an instance. A class's "
                f"fields are set as in settings={{'{name}.steps': 50}}."
            )
        study.fingerprint["code"], studies[name] = code_fingerprint(attack), study
    return studies
