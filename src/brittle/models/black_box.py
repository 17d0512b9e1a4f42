"""Models that can only be asked: ONNX files and plain Python callables."""

import ast
import hashlib
import mmap
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from brittle.core.access import Access
from brittle.core.errors import BrittleError
from brittle.core.resizing import Resize
from brittle.models.classifier import PUBLISHED, Checkpoint
from brittle.models.lent import Lent
from brittle.models.metadata import classes_in, normalisers_in
from brittle.models.outputs import parts_of
from brittle.models.preprocessing import Preprocessing

ONNX_TYPES = {"tensor(float)": "float32", "tensor(float16)": "float16", "tensor(double)": "float64"}
# The mean and std of each Image.NominalPixelRange in ONNX's own metadata.
RANGES = {
    "normalized_0_1": (0, 1),
    "normalized_1_1": (0.5, 0.5),
    "nominalrange_0_255": (0, 1 / 255),
}


class BlackBox(nn.Module):
    """Wraps a function as a module, and gives it its own copy of the pixels on the CPU."""

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function if isinstance(function, OnnxRunner) else Lent(function)

    def forward(self, pixels: Tensor) -> Any:
        if isinstance(self.function, OnnxRunner):
            self.function.move_to(pixels.device)
        with torch.no_grad():
            output = self.function(pixels.detach().to("cpu", copy=True))
        if not (parts := parts_of(output)):
            return _as_tensor(output, pixels.device)
        parts = {key: _as_tensor(part, pixels.device) for key, part in parts.items()}
        return tuple(parts.values()) if list(parts) == list(range(len(parts))) else parts


def _as_tensor(answer: Any, device: torch.device) -> Any:
    """The answer as a tensor, or as it is if it is no array of numbers."""
    try:
        found = answer.detach() if isinstance(answer, Tensor) else torch.tensor(np.asarray(answer))
    except (TypeError, ValueError):
        return answer
    return found.to(device)


def from_callable(function: Callable[[Tensor], Any], origin: str = "") -> Checkpoint:
    name = getattr(function, "__name__", type(function).__name__)
    return Checkpoint(BlackBox(function), origin or f"the callable {name}", access=Access.SCORES)


class OnnxRunner:
    def __init__(self, source: Path | bytes) -> None:
        try:
            import onnxruntime
        except ImportError:
            raise BrittleError(
                "ONNX files need ONNX Runtime: pip install onnxruntime (the onnx extra)."
            ) from None
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        self.source, self.device = source, torch.device("cpu")
        self.session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
        self.entry, *others = inputs = self.session.get_inputs()
        if others or len(self.entry.shape) != 4 or self.entry.type not in ONNX_TYPES:
            found = ", ".join(f"{i.type} {i.shape}" for i in inputs)
            raise BrittleError(
                f"It must take one batch of floating-point images, but takes {found}."
            )
        first, *later = self.session.get_outputs()
        tables = (each for each in later if each.type in ONNX_TYPES and len(each.shape) == 2)
        self.outputs = [each.name for each in (first, *tables)]  # any of them may be the logits
        self.batch, *sides = (s if isinstance(s, int) and s > 0 else None for s in self.entry.shape)
        self.channels_last = sides[2] in (1, 3) and sides[0] not in (1, 3)
        self.shape = (sides[2], *sides[:2]) if self.channels_last else sides

    def move_to(self, device: torch.device) -> None:
        """Follow the run to its GPU, if this build of ONNX Runtime can."""
        import onnxruntime

        if device == self.device:
            return
        self.device = device
        if device.type != "cuda":
            self.session.set_providers(["CPUExecutionProvider"])
        elif "CUDAExecutionProvider" in onnxruntime.get_available_providers():
            options = {"device_id": device.index or 0, "use_tf32": 0}
            self.session.set_providers([("CUDAExecutionProvider", options), "CPUExecutionProvider"])
        else:
            warnings.warn(
                "ONNX files run on the CPU: onnxruntime-gpu would use the GPU.", stacklevel=2
            )

    def __call__(self, pixels: Tensor) -> Any:
        images = pixels.numpy()
        size, outputs = self.batch or len(images), []
        for start in range(0, len(images), size):
            part = images[start : start + size].astype(ONNX_TYPES[self.entry.type])
            filled = np.resize(part, (size, *part.shape[1:]))  # the file may fix its batch size
            answers = self.session.run(self.outputs, {self.entry.name: filled})
            outputs.append([answer[: len(part)] for answer in answers])
        first, *others = (np.concatenate(parts) for parts in zip(*outputs, strict=True))
        return (first, *others) if others and first.ndim > 1 else first

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        """Pickle the graph together with its weights, since a worker may lack the file."""
        import onnx

        return OnnxRunner, (onnx.load(str(self.source)).SerializeToString(),)


def from_onnx(file: Path) -> Checkpoint:
    if not file.is_file():
        raise BrittleError(f"There is no file {file}.")
    loaded = OnnxRunner(file)
    checkpoint, (channels, height, width) = from_callable(loaded, file.name), loaded.shape
    checkpoint.size, checkpoint.channels = (height, width) if height and width else None, channels
    checkpoint.channels_last = loaded.channels_last
    with file.open("rb") as content:
        checkpoint.digest = hashlib.file_digest(content, "sha256").hexdigest()
        with mmap.mmap(content.fileno(), 0, access=mmap.ACCESS_READ) as graph:
            checkpoint.quantised = graph.find(b"DynamicQuantize") >= 0
    checkpoint.is_stock = True
    _read_metadata(checkpoint, loaded.session.get_modelmeta().custom_metadata_map)
    return checkpoint


def _read_metadata(checkpoint: Checkpoint, texts: Mapping[str, str]) -> None:
    """Take what the exporter says of the outputs' names and of the input."""
    entries: dict[str, Any] = {key.casefold(): text.casefold() for key, text in texts.items()}
    for key, text in texts.items():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            entries[key.casefold()] = ast.literal_eval(text)
    checkpoint.saved_classes = classes_in(entries)
    size = entries.get("imgsz", entries.get("input_size"))
    match [size, size] if isinstance(size, int) else size:
        case [*_, int(height), int(width)] if min(height, width) > 3:
            checkpoint.size = checkpoint.size or (height, width)

    by_metadata = "its ONNX metadata"
    if scale := RANGES.get(str(entries.get("image.nominalpixelrange"))):
        checkpoint.mean, checkpoint.std = scale[:1], scale[1:]
        checkpoint.normalised_by = by_metadata
        checkpoint.stated |= {"mean"}
    for _, _, normaliser in normalisers_in(entries):  # not stated, since the graph may apply it
        checkpoint.mean, checkpoint.std = normaliser
        checkpoint.normalised_by = by_metadata
    if (order := entries.get("image.bitmappixelformat")) in ("rgb8", "bgr8"):
        checkpoint.bgr = order == "bgr8"
        checkpoint.stated |= {"layout"}

    crop = entries.get("crop_pct")
    if (entries.get("author"), entries.get("task")) == ("ultralytics", "classify"):
        crop, checkpoint.normalised_by, checkpoint.stated = 1, by_metadata, PUBLISHED
    if isinstance(crop, int | float) and 0.1 <= crop <= 1:
        interpolation = "bicubic" if entries.get("interpolation") == "bicubic" else "bilinear"
        resize = Resize(interpolation=interpolation, always=True)
        checkpoint.preprocessing = Preprocessing(crop, resize)
        checkpoint.stated |= {"crop"}
