"""Tries a model before anything is written: its outputs, its labels and its first clean images."""

import time

import torch
from torch import Tensor, nn

from brittle.bounds.smoothing import VOTES
from brittle.core.access import Access
from brittle.core.errors import BrittleError, is_out_of_memory
from brittle.core.generators import fixed_randomness
from brittle.core.paths import last_name
from brittle.core.records import Record
from brittle.data.labels import LabelMap
from brittle.diagnosis import Diagnosis
from brittle.engine.device import describe_device
from brittle.models.draws import Draws
from brittle.remedies.randomness import differ
from brittle.remedies.remedy import Remedies
from brittle.remedies.traced import Traced
from brittle.runner.preflight.chance import chance_diagnosis
from brittle.runner.preflight.classes import class_order, restriction_advice
from brittle.runner.preflight.misreading import misreading
from brittle.runner.preflight.readings import TRIAL_IMAGES
from brittle.runner.preflight.space import space_notes
from brittle.store.manifest import ModelEntry, Note
from brittle.store.merging import refuse
from brittle.store.run import SHARD
from brittle.studies.context import ModelInfo, RunContext
from brittle.studies.measurement import Measurement
from brittle.studies.task import LoadedModel, pixels_of

TIMED_PASSES = 6
IMAGES_A_CLASS = 10  # show a swapped pair; their records serve the run, so they cost nothing


def examine(
    loaded: LoadedModel,
    context: RunContext,
    labels: LabelMap,
    fingerprint: str,
    diagnosis: Diagnosis,
) -> ModelInfo:
    model, checkpoint, outputs = loaded.module, loaded.module.checkpoint, loaded.outputs.classes
    pixels = pixels_of(context.reader, context.items[:1], loaded)
    spec = context.settings.models[model.name]
    notes, probe = [*checkpoint.notes, *space_notes(checkpoint, context)], []
    access = checkpoint.access if model.surrogate is None else Access.GRADIENTS
    if not loaded.draws or _repeats(model, loaded.draws, pixels):
        with fixed_randomness(loaded.device):
            probe = _behaviour(loaded, pixels)
    else:
        notes.append(
            "Its randomness is not from the global generators of torch, NumPy or Python, so the "
            "run's seed doesn't fix it, and a second run gives other draws."
        )
    remedies = loaded.remedies.in_words()
    if checkpoint.surrogate and not (
        model.surrogate is not None and loaded.remedies.without_surrogate
    ):
        remedies["surrogate"] = f"follows the gradient of {checkpoint.surrogate} (BPDA)"
    if checkpoint.is_stock and not ("mean" in checkpoint.stated or labels.outputs):
        notes.append(
            f"Without labels, nothing can check that it takes the mean {checkpoint.mean} and std "
            f"{checkpoint.std}. Give 'mean' and 'std' in its options to settle this."
        )
    entry = ModelEntry(
        origin=last_name(checkpoint.origin),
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
        class_order=class_order(model.name, context),
        outputs_in_data=len(set(labels.outputs.values())),
        access=access.name.lower(),
        draws=loaded.remedies.draws,
        smoothing=loaded.smoothing,
        checks=diagnosis.checks,
        remedies=remedies,
        surrogate=checkpoint.surrogate,
        family=spec.family or _family_named(spec.group) or _family_of(model.network),
        group=spec.group or "",
        reference=spec.reference or "",
        notes=[Note(text=text, model=model.name) for text in notes],
    )
    _time_inference(loaded, context, entry, pixels)
    seconds = min(entry.latencies) * (loaded.remedies.draws or 1)
    return ModelInfo(entry, labels, seconds, loaded.remedies)


def _repeats(model: nn.Module, draws: Draws, image: Tensor) -> bool:
    with torch.no_grad():
        return not differ(*(draws.logits(model, image, [0], 2)[0] for _ in range(2)))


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
            if loaded.smoothing:
                with loaded.under_noise(image[0], 0) as answers:
                    answers(VOTES).cpu()
            else:
                loaded.module(image).cpu()  # the copy waits for the device
            entry.latencies.append(time.perf_counter() - started)


def try_clean(loaded: LoadedModel, context: RunContext, clean: Measurement) -> None:
    """Classify the first images, and stop if the labels and the model can't belong together."""
    name, store, items = loaded.module.name, context.store, context.items
    info = context.models[name]
    rows = [] if info.starts_afresh else store.shard(name, clean.description.key, 0).to_pylist()
    stored = [Record(**row) for row in rows]
    done = {record.image: record.label for record in stored}
    outputs = info.labels.outputs
    if outputs and any(done[item.id] != outputs[item.label] for item in items if item.id in done):
        refuse(store.name, f"in which the same labels went to other outputs of {name}")
    for_order = min(IMAGES_A_CLASS * len(info.labels.used), SHARD) if info.labels.assumed else 0
    new = [item for item in items[: max(TRIAL_IMAGES, for_order)] if item.id not in done]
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
    chance = chance_diagnosis(labels, predictions, loaded.outputs.classes)
    if not (chance and context.settings.allow_chance):
        _check_readings(loaded, context, clean, stored + info.first_records)
        if chance:
            said = f"{chance} {advice}".strip()
            raise BrittleError(f"{name}: {said} Pass --allow-chance to go on regardless.")
    info.entry.notes += [Note(text=text, model=name) for text in (chance, advice) if text]


def _check_readings(
    loaded: LoadedModel, context: RunContext, clean: Measurement, records: list[Record]
) -> None:
    """Stop if another reading is clearly more accurate. A resumed run asks only if it has grown."""
    name, manifest = loaded.module.name, context.store.manifest()
    tried = manifest.models[name].readings_tried_at if manifest and name in manifest.models else 0
    is_due = context.reader.source.labelled and len(context.items) > tried
    if is_due and (found := misreading(loaded, context, clean, records)):
        raise BrittleError(f"{name}: {found}")
    context.models[name].entry.readings_tried_at = max(tried, len(context.items))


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


def _behaviour(loaded: LoadedModel, pixels: Tensor) -> list[float]:
    """Fingerprint the model's code by random mixtures of its logits and its gradient's norm."""
    pixels = torch.cat([pixels, loaded.probe[:1]]).requires_grad_()
    mixer = torch.randn(loaded.outputs.classes, 4, generator=torch.Generator().manual_seed(0))
    with torch.enable_grad():
        with Traced(pixels, loaded.outputs.classes):  # which lets it turn its input into NumPy's
            has_surrogate = loaded.surrogate is not None
            logits = (
                loaded.logits(pixels, remedies=Remedies())
                if has_surrogate
                else loaded.module(pixels)
            )
        mixed = logits.nan_to_num(0, 0, 0) @ mixer.to(loaded.device)
        try:
            slope = torch.autograd.grad(mixed.sum(), pixels)[0].nan_to_num(0, 0, 0).norm().item()
        except RuntimeError as error:  # it has no gradient
            if is_out_of_memory(error):
                raise
            slope = 0.0
    numbers = torch.tensor([*mixed.flatten().tolist(), slope])
    return numbers.nan_to_num().tolist()  # huge logits overflow, and JSON has no infinity
