"""The flags that `brittle compare` and `brittle paper` share."""

import inspect
from collections.abc import Callable
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

import typer


def option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


def switch(name: str, text: str) -> Any:
    return typer.Option(name, help=text, show_default=False)


Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]
DryRun = Annotated[bool, switch("--dry-run", "Show the work and its time.")]
BY = option("A,B", "Columns of the data to slice by. Default: those with few values.")
MODELS = (
    "A Hugging Face id or folder, torchvision/NAME, an alias from `brittle list`, FILE.py:FUNCTION "
    "or FILE.onnx. NAME=MODEL sets the name shown."
)
SHARED: dict[str, tuple[Any, Any]] = {
    "models": (list[str], typer.Argument(metavar="[MODEL]...", help=MODELS)),
    "data": (str, option("SOURCE", "A folder, sheet, parquet, array, tar, Hub id or neurips2017.")),
    "split": (str, option("NAME", "Which part of the data. Default: its only held-out one.")),
    "image_column": (str, option("NAME", "The column or array that holds the images.")),
    "label_column": (str, option("NAME|none", "The column or array that holds the labels.")),
    "data_layout": (str, option("nchw|nhwc|nhw", "An array's axes, where its shape doesn't tell.")),
    "bit_depth": (int, option("BITS", "In use in 16-bit images. Default: the least that fits.")),
    "by": (list[str], BY),
    "shift": (list[str], option("NAME=DATA", "A further test set. Repeatable.")),
    "transform": (list[str], option("NAME=FILE.py:FUNCTION", "Your own corruption. Repeatable.")),
    "study": (list[str], option("A,B", "Studies or presets: see `brittle list`.")),
    "eps": (list[str], option("RADII", "Such as 1/255,2/255; auto; or linf=8/255,l2=0.5.")),
    "norm": (list[str], option("linf|l2|l1|l0", "The radii's norm, or several. Default: linf.")),
    "target": (str, option("CLASS", "Aim at this, or at random, runner-up or least-likely.")),
    "protocol": (str, option("paper", "As in the paper: the last iterate, and one run a radius.")),
    "limit": (int, option("N", "Use a seeded sample of N images.")),
    "time": (str, option("30min", "Run as many images as fit in this time.")),
    "until_decided": (bool, switch("--until-decided", "Add images until the verdict is sure.")),
    "margin": (float, option("SHARE", "The gap within which models are alike. Default: 0.02.")),
    "size": (str, option("PIXELS", "A side, or HEIGHTxWIDTH. Default: the largest model's.")),
    "crop": (float, option("SHARE", "How much of a photograph to keep. Default: the models' own.")),
    "squash": (bool, switch("--squash", "Resize both sides of a photograph, and crop nothing.")),
    "alpha": (str, option("white|black|drop", "Blend with this colour, or not. Default: white.")),
    "exif": (str, option("apply|ignore", "A photograph's EXIF orientation. Default: apply.")),
    "class_order": (str, option("ORDER", "text, natural, numeric, from-0, from-1, or A,B,C.")),
    "restrict_classes": (bool, switch("--restrict-classes", "Only the data's classes compete.")),
    "set_": (list[str], option("STUDY.KEY=VALUE", "A study's setting. Repeatable.", "--set")),
    "config": (Path, option("FILE.toml", "Settings and models' options.")),
    "seed": (int, option("S", "Default: 0.")),
    "batch_size": (int, option("B", "Changes speed and memory only. Default: what fits.")),
    "device": (str, option("D", "Default: cuda if there is one, else cpu.")),
    "precision": (str, option("fp32|fp16|bf16", "Of the search. Default: chosen by a trial.")),
    "compile": (bool, switch("--compile/--no-compile", "The search. Default: long GPU runs.")),
    "workers": (int, option("N", "Work in N processes, with a GPU or some cores each.")),
    "cluster": (str, option("ADDRESS", "Work on this Ray cluster.")),
    "out": (Path, option("DIR", "The run folder. Default: one under runs/ for this command.")),
    "export": (str, option("exact|png", "Save the examples. A PNG is judged again once rounded.")),
    "no_pictures": (bool, switch("--no-pictures", "Store no picture of any image.")),
    "skip_unreadable": (bool, switch("--skip-unreadable", "Leave out images that can't be read.")),
    "allow_chance": (bool, switch("--allow-chance", "Go on though clean accuracy is at chance.")),
    "verbose": (bool, switch("--verbose", "Log loads, precision, fallbacks and resumes.")),
}


def shared(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the shared flags in place of the command's `**given`, which receives them."""
    *own, _ = inspect.signature(command).parameters.values()
    for name, (kind, flag) in SHARED.items():
        annotation = Annotated[kind | None, flag]  # type: ignore[valid-type]
        own.append(Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
    command.__signature__ = inspect.Signature(own)  # type: ignore[attr-defined]
    return command
