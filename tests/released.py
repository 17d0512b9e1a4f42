"""Run folders that released code wrote, and the commands that it was given.

`python tests/released.py FIRST SECOND` makes fixtures/released.zip again. FIRST and SECOND are the
`src` folders of the commits 0a98085 and 8713c96, which both wrote format 1. With no arguments, it
makes the fixture of today's format, with today's code.

format-1.zip is a `brittle paper` folder from 0a98085, with its inputs. grown.zip was written
between the two releases, and has both PGDs and added radii.
"""

import os
import shutil
import struct
import subprocess
import sys
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from PIL import Image

import brittle

FIXTURES = Path(__file__).parent / "fixtures"
RADII = [0.01, 0.04]
LIMIT = 8  # of the 12 images, so that a folder can grow
REVISED = ("ddn", "fmn", "square", "boundary", "hopskipjump")
SHORT = {"ddn.steps": 10, "fmn.steps": 10, "square.queries": 30, "boundary.steps": 20}
SHORT |= {"hopskipjump.queries": 60, "square.eps": RADII, "transfer.steps": 2}


def scattered(*shape):
    """Numbers from 0 to 1 that are the same to the last bit on every machine."""
    places = torch.arange(torch.Size(shape).numel())
    return (places * places * 7919 % 251).view(shape) / 256


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Parameter(scattered(48, 16) - 0.5)
        self.second = torch.nn.Parameter(scattered(16, 3) - 0.5)

    def forward(self, pixels):
        return (4 * (pixels.flatten(1) - 0.5) @ self.first).sin() @ self.second


def brighten(model, images, labels, eps):
    return (images + eps).clamp(0, 1)


class Darken:
    @staticmethod
    def step(eps):
        return eps

    def __call__(self, model, images, labels, eps):
        return (images - self.step(eps)).clamp(0, 1)


def twelve_bit_tiffs():
    tags = {256: 2, 257: 1, 258: 12, 259: 1, 262: 1, 273: 8, 278: 1, 279: 3}
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, number, 0) for tag, number in tags.items())
    Path("tiffs").mkdir(exist_ok=True)
    for level in range(12):
        header = b"II*\0" + struct.pack("<I", 12) + bytes([255, 240, level, 0])
        content = header + struct.pack("<H", len(tags)) + entries + bytes(4)
        Path(f"tiffs/{level}.tif").write_bytes(content)
    return "tiffs"


def deep_pngs():
    Path("pngs").mkdir(exist_ok=True)
    for index, levels in enumerate((4096 * scattered(12, 4, 4)).numpy().astype("uint16")):
        Image.fromarray(levels).save(f"pngs/{index}.png")
    return "pngs"


def compare(out, studies, data=None, models=("a",), **changes):
    data = scattered(12, 3, 4, 4) if data is None else data
    given = {"limit": LIMIT, "size": 4, "export": "exact", "progress": False} | changes
    given["settings"] = SHORT | changes.get("settings", {})
    return brittle.compare({name: Net() for name in models}, data, studies, out=out, **given)


def quick(out, **changes):
    return compare(out, "quick", **{"eps": RADII} | changes)


def default(out, **changes):
    given = {"eps": RADII, "settings": {"strong.effort": 0.1234567, "fgsm.eps": 0.001}}
    return compare(out, "default,transfer", **given | changes)


def revised(out, **changes):
    return compare(out, REVISED, **{"models": ("a", "b")} | changes)


def own(out, **changes):
    attacks = {"brighten": brighten, "darken": Darken()}
    return compare(out, "clean", **{"eps": RADII, "attacks": attacks} | changes)


def tiffs(out, **changes):
    return compare(out, "clean", twelve_bit_tiffs(), **changes)


def pngs(out, **changes):
    return compare(out, "fgsm", deep_pngs(), **changes)


# The commands that each folder was given. The second release went on with a copy of `first`.
FIRST = {"first": (quick, revised, own), "first-tiffs": (tiffs,), "first-pngs": (pngs,)}
SECOND = {"second": (default, revised, own), "both": (default, revised)}
TODAY = {"run": (default, revised, own)}


def write(folders):
    warnings.simplefilter("ignore")
    for folder, commands in folders.items():
        if folder == "both":
            shutil.copytree("first", folder)
        for command in commands:
            command(folder, **{"limit": LIMIT + 2} if folder == "both" else {})


def make(name, steps):
    with TemporaryDirectory() as scratch:
        for source, folders in steps:
            paths = os.pathsep.join(str(Path(p).resolve()) for p in (source, FIXTURES.parent))
            script = f"import released; released.write(released.{folders})"
            environment = os.environ | {"PYTHONPATH": paths}
            subprocess.run([sys.executable, "-c", script], cwd=scratch, env=environment, check=True)
        for pattern in ("*/figures", "tiffs", "pngs"):
            for folder in Path(scratch).glob(pattern):
                shutil.rmtree(folder)
        for file in [*Path(scratch).glob("*/report.html"), *Path(scratch).glob("*/tables/[!p]*")]:
            file.unlink()
        shutil.make_archive(str(FIXTURES / name), "zip", scratch)


if __name__ == "__main__":
    if sys.argv[1:]:
        make("released", zip(sys.argv[1:], ("FIRST", "SECOND"), strict=True))
    else:
        from brittle.store.manifest import FORMAT

        make(f"format-{FORMAT}", [(Path(brittle.__file__).parents[1], "TODAY")])
