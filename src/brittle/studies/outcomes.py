"""Turns the engine's results into records, examples and exported files."""

import io
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import PIL.Image

from brittle.attacks.search import Result
from brittle.core.naming import file_stem
from brittle.core.records import TRACE_MARKS, Example, ImageResult, Record, Status
from brittle.engine.rows import Image
from brittle.store.pictures import attacked_file, jpeg
from brittle.studies.task import Sample, Task


def unattacked(sample: Sample, least_distance: bool = False) -> Result:
    """Turn the clean prediction into a result, for an image that needs no search."""
    if sample.clean_prediction is None:
        return Result(Status.NUMERICAL_FAILURE)
    out_of_reach = least_distance and sample.clean_prediction == sample.label == sample.target
    return Result(distance=math.inf if out_of_reach else 0.0)


def needs_attack(sample: Sample, skip_errors: bool = True) -> bool:
    if sample.clean_prediction is None:
        return False
    if sample.target is not None:  # it has a hit rate only where the answer can change to that
        return sample.clean_prediction == sample.label != sample.target
    return sample.clean_prediction == sample.label or not skip_errors


def add_files(
    made: ImageResult, task: Task, record: Record, result: Result, image: Image
) -> Record:
    """Export an example and keep the image's first one. Return the record, with its file's name."""
    if result.pixels is None or not (task.export or task.keep_examples) or not record.succeeded:
        return record
    if task.export:
        description, content = task.description, io.BytesIO()
        file = f"adversarial/{description.key}/{file_stem(task.model)}/{file_stem(image.id)}"
        if record.eps is not None:
            file += f"-{description.epsilons.index(record.eps)}"
        if result.levels is None:
            file += ".npy"
            np.save(content, result.pixels.cpu().numpy())
        else:
            file += ".png"
            PIL.Image.fromarray(result.levels.permute(1, 2, 0).squeeze(2).numpy()).save(
                content, "png"
            )
        record = replace(record, file=file, png_fooled=result.fooled_in_8_bits)
        made.files[file] = content.getvalue()
    if task.keep_examples and made.example is None:
        made.example = Example(record, image.pixels.numpy(), result.pixels.cpu().numpy())
        if image.id in task.pictured:
            file = attacked_file(task.description.key, task.model, image.id, record.eps)
            made.files[file] = jpeg(made.example.adversarial)
    return record


def to_record(task: Task, sample: Sample, radius: float, result: Result) -> Record:
    description, prediction, confidence = task.description, result.prediction, result.confidence
    if prediction is None and result.status in (Status.OK, Status.NOT_FOUND):
        prediction, confidence = sample.clean_prediction, sample.clean_confidence
    correct = None if prediction is None else prediction == sample.label
    was_right = sample.clean_prediction == sample.label
    answers: Sequence[int | None] = result.drawn or [prediction]
    aimed = sample.target is not None and needs_attack(sample) and prediction is not None
    record = Record(
        study=description.study,
        model=task.model,
        source=task.source,
        norm=description.norm,
        eps=radius if math.isfinite(radius) else None,
        image=sample.item.id,
        label=sample.label,
        prediction=prediction,
        correct=correct,
        distance=math.inf if result.status == Status.NOT_FOUND else result.distance,
        queries=result.queries,
        probes=result.probes,
        status=result.status,
        attack=(result.attack or description.study) if was_right and correct is False else "",
        zero_gradient=result.zero_gradient,
        target=sample.target,
        hit=answers.count(sample.target) / len(answers) if aimed else None,
        parameters=result.parameters,
        expected_accuracy=answers.count(sample.label) / len(answers) if result.drawn else None,
        selection_score=result.selection_score,
        effort=description.effort,
        confidence=confidence,
    )
    if not (description.counted and math.isinf(radius) and result.trace):
        return record
    marks = [mark for mark in TRACE_MARKS if mark < result.queries]
    distances = result.trace[: len(marks) + 1]
    return replace(record, trace_queries=[*marks, result.queries], trace_distances=distances)
