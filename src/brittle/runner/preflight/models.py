"""Tries a model before anything is written: its outputs, its labels and its first clean images."""

import time

import torch
from torch import Tensor, nn

from brittle.core.access import Access
from brittle.core.errors import BrittleError, is_out_of_memory
from brittle.core.generators import fixed_randomness
from brittle.core.records import Record
from brittle.data.labels import LabelMap
from brittle.engine.device import describe_device
from brittle.models.classifier import Classifier
from brittle.models.draws import Draws
from brittle.runner.preflight.chance import chance_diagnosis
from brittle.runner.preflight.classes import restriction_advice
from brittle.runner.preflight.space import space_notes
from brittle.store.manifest import Check, ModelEntry, Note
from brittle.store.merging import refuse
from brittle.studies.context import ModelInfo, RunContext
from brittle.studies.measurement import Measurement
from brittle.studies.task import LoadedModel, pixels_of

TRAIT_IMAGES, TRIAL_IMAGES, TIMED_PASSES = 5, 100, 6
SURROGATE_IMAGES, SURROGATE_AGREEMENT = 20, 0.8


def examine(
    loaded: LoadedModel, context: RunContext, labels: LabelMap, fingerprint: str
) -> ModelInfo:
    model, checkpoint, outputs = loaded.module, loaded.module.checkpoint, loaded.outputs.classes
    first = context.items[:TRAIT_IMAGES][: max(2, loaded.batch_size)]
    pixels = pixels_of(context.reader, first, loaded)
    started = time.perf_counter()
    checks = _trait_checks(loaded, pixels)
    seconds = (time.perf_counter() - started) / (2 * len(first))
    repeatable = all(check.name != "randomised" for check in checks)
    if loaded.draws:
        seconds *= loaded.draws.per_query
        checks = [check for check in checks if check.name != "randomised"]
    if model.surrogate is not None:
        _check_surrogate(model.surrogate, loaded, pixels)
        checks += _unlike_surrogate(model.surrogate, loaded, context)

    spec = context.settings.models[model.name]
    notes = [*checkpoint.notes, *space_notes(checkpoint, context)]
    probe = _behaviour(loaded, pixels[:1]) if repeatable else []
    access = checkpoint.access if model.surrogate is None else Access.GRADIENTS
    if loaded.draws and _repeats(model, loaded.draws, pixels[:1]):
        with fixed_randomness(loaded.device):
            probe = _behaviour(loaded, pixels[:1])
    elif loaded.draws:
        notes.append(
            "Its randomness is not from the global generators of torch, NumPy or Python, so the "
            "run's seed doesn't fix it, and a second run gives other draws."
        )
    if probe and probe[-1] == 0 and access is Access.GRADIENTS:
        notes.append(
            "No gradient reaches its input. If a part of it runs under torch.no_grad() or is "
            "followed by detach(), as a frozen backbone often is, remove that. If a step has no "
            "gradient, as rounding has none, give it a 'surrogate'."
        )
    if checkpoint.caution:
        notes.append(f"{checkpoint.caution} Give 'mean' and 'std' in its options to settle this.")
    if labels.assumed:
        notes.append(
            f"It doesn't name its outputs, so they are matched {labels.method}. "
            "List its 'classes' in its options to settle this."
        )
    entry = ModelEntry(
        origin=checkpoint.origin,
        fingerprint=fingerprint,
        probe=probe,
        parameters=sum(parameter.numel() for parameter in model.network.parameters()),
        stored_precision=model.stored_precision,
        mean=checkpoint.mean,
        std=checkpoint.std,
        normalised_by=checkpoint.normalised_by,
        size=checkpoint.size,
        outputs=outputs,
        labels=labels.method,
        outputs_in_data=len(set(labels.outputs.values())),
        access=access.name.lower(),
        draws=checkpoint.draws,
        surrogate=checkpoint.surrogate,
        family=spec.family or _family_named(spec.group) or _family_of(model.network),
        group=spec.group or "",
        checks=checks,
        notes=[Note(text=text, model=model.name) for text in notes],
    )
    _time_inference(loaded, context, entry, pixels[:1])
    return ModelInfo(entry, labels, seconds)


def _check_surrogate(surrogate: Classifier, loaded: LoadedModel, pixels: Tensor) -> None:
    with torch.no_grad():
        outputs = surrogate(pixels).shape[1]
    name, classes = loaded.module.name, loaded.module.checkpoint.classes
    if outputs != loaded.outputs.classes:
        raise BrittleError(
            f"{name} has {loaded.outputs.classes} outputs, but its surrogate has {outputs}."
        )
    theirs = surrogate.checkpoint.classes
    if classes and theirs and classes != theirs and sorted(classes) == sorted(theirs):
        raise BrittleError(f"The surrogate of {name} has the same classes in another order.")


def _unlike_surrogate(
    surrogate: Classifier, loaded: LoadedModel, context: RunContext
) -> list[Check]:
    """Warn if the surrogate answers otherwise, since its gradient then leads attacks astray."""
    items, alike = context.items[:SURROGATE_IMAGES], 0
    for item in items:
        pixels = pixels_of(context.reader, [item], loaded)
        with fixed_randomness(loaded.device):
            answer = loaded.judge(pixels).argmax(1)
        with fixed_randomness(loaded.device), torch.no_grad():
            alike += int(surrogate(pixels).argmax(1) == answer)
    if alike >= SURROGATE_AGREEMENT * len(items):
        return []
    text = (
        f"Its surrogate gives its answer on only {alike} of {len(items)} clean images, so attacks "
        "may fail and overstate its accuracy. Check the surrogate's weights and normalisation."
    )
    question = "Does its surrogate answer as it does?"
    return [Check(name="surrogate", question=question, measured=text, passed=False)]


def _repeats(model: nn.Module, draws: Draws, image: Tensor) -> bool:
    with torch.no_grad():
        return not _differ(*(draws.logits(model, image, [0], 2)[0] for _ in range(2)))


def _time_inference(
    loaded: LoadedModel, context: RunContext, entry: ModelEntry, image: Tensor
) -> None:
    """Time the model itself on one image, unless the folder has its times on this hardware."""
    manifest, entry.timed_on = context.store.manifest(), describe_device(loaded.device)
    before = manifest.models.get(loaded.module.name) if manifest else None
    if before and before.timed_on == entry.timed_on:
        entry.latencies = before.latencies
        return
    with torch.no_grad():
        for _ in range(TIMED_PASSES):
            started = time.perf_counter()
            loaded.module(image).cpu()  # the copy waits for the device
            entry.latencies.append(time.perf_counter() - started)


def try_clean(loaded: LoadedModel, context: RunContext, clean: Measurement) -> None:
    """Classify the first images, and stop if the labels and the model can't belong together."""
    name, store, items = loaded.module.name, context.store, context.items
    info = context.models[name]
    stored = [Record(**row) for row in store.shard(name, clean.description.key, 0).to_pylist()]
    done = {record.image: record.label for record in stored}
    outputs = info.labels.outputs
    if outputs and any(done[item.id] != outputs[item.label] for item in items if item.id in done):
        refuse(store.name, f"in which the same labels went to other outputs of {name}")
    new = [item for item in items[:TRIAL_IMAGES] if item.id not in done]
    task = clean.load(context, clean.task(name, new, read=context.reader))
    started = time.perf_counter()
    results = [result for batch in task.run(loaded, task) for result in batch]
    info.first_records = [record for result in results for record in result.records]
    if len(new) >= loaded.batch_size:
        info.seconds_a_pass = (time.perf_counter() - started) / len(new)

    pairs = [(r.label, r.prediction) for r in stored + info.first_records]
    judged = [(label, guess) for label, guess in pairs if label is not None and guess is not None]
    if not judged:
        raise BrittleError(f"{name} gives NaN logits for every image. Check its weights and std.")
    labels, predictions = zip(*judged, strict=True)
    advice = restriction_advice(predictions, info.labels, context.reader.source)
    if diagnosis := chance_diagnosis(labels, predictions, loaded.outputs.classes):
        if not context.settings.allow_chance:
            said = f"{diagnosis} {advice}".strip()
            raise BrittleError(f"{name}: {said} Pass --allow-chance to go on regardless.")
        info.entry.notes.append(Note(text=diagnosis, model=name))
    if advice:
        info.entry.notes.append(Note(text=advice, model=name))


def _family_named(group: str | None) -> str:
    """The family that a group such as `ViT`, `CNNs` or `MLP-Mixer` is named after."""
    name = (group or "").casefold().removeprefix("mlp-").removesuffix("s")
    return name if name in ("vit", "mixer", "cnn") else ""


def _family_of(network: nn.Module) -> str:
    """Judge by the layers: `vit`, `mixer` or `cnn`, or nothing for a hybrid or a black box."""
    parts = list(network.modules())
    names = " ".join(type(part).__name__ for part in parts)
    convolutional = sum(isinstance(part, nn.Conv2d) for part in parts) > 1  # not just patches
    if "Attention" in names:
        return "" if convolutional else "vit"
    if convolutional:
        return "cnn"
    return "mixer" if "MlpMixer" in names else ""


def _differ(first: Tensor, second: Tensor) -> bool:
    """Whether any logit's gap to the top one differs, whatever offset or mask the model adds."""
    top = first.topk(2)
    gaps, others = (logits - logits.gather(1, top.indices[:, :1]) for logits in (first, second))
    spread = top.values.diff().abs().nan_to_num(0, 0, 0).mean()
    allowed = 1e-3 * (gaps.abs() + spread) + 1e-5 * top.values[:, :1].abs() + 1e-6
    return bool(((gaps - others).abs() > allowed).any())


def _behaviour(loaded: LoadedModel, pixels: Tensor) -> list[float]:
    """Fingerprint the model's code by random mixtures of its logits and its gradient's norm."""
    pixels = torch.cat([pixels, loaded.probe[:1]]).requires_grad_()
    mixer = torch.randn(loaded.outputs.classes, 4, generator=torch.Generator().manual_seed(0))
    with torch.enable_grad():
        model = loaded.module if loaded.surrogate is None else loaded.logits
        mixed = model(pixels).nan_to_num(0, 0, 0) @ mixer.to(loaded.device)
        try:
            slope = torch.autograd.grad(mixed.sum(), pixels)[0].nan_to_num(0, 0, 0).norm().item()
        except RuntimeError as error:  # it has no gradient
            if is_out_of_memory(error):
                raise
            slope = 0.0
    numbers = torch.tensor([*mixed.flatten().tolist(), slope])
    return numbers.nan_to_num().tolist()  # huge logits overflow, and JSON has no infinity


def _trait_checks(loaded: LoadedModel, pixels: Tensor) -> list[Check]:
    with torch.no_grad():
        if not _differ(loaded.module(pixels), loaded.module(pixels)):
            return []
    text = (
        "Its outputs change from one pass to the next, even in evaluation mode. Set 'draws' in its "
        "options, such as 20, to average the attacks and the scores over that randomness."
    )
    return [
        Check(name="randomised", question="Do its answers repeat?", measured=text, passed=False)
    ]
