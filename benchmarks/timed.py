"""How closely `brittle compare --time` keeps its time, from the start of Python to its exit.

python benchmarks/timed.py 1,5,20 timm/resnet18.tv_in1k --data neurips2017
"""

import os
import subprocess
import sys
import time
from tempfile import TemporaryDirectory

import pandas as pd


def main(minutes: str, *words: str) -> None:
    for asked in map(float, minutes.split(",")):
        with TemporaryDirectory() as out:
            command = ["brittle", "compare", *words, "--time", f"{asked}min", "--out", out]
            started, before = time.perf_counter(), os.times()
            subprocess.run([sys.executable, "-m", *command], check=True, stdout=subprocess.DEVNULL)
            wall, cpu = time.perf_counter() - started, sum(os.times()[2:4]) - sum(before[2:4])
            summary = pd.read_csv(f"{out}/summary.csv")
        images = sorted(set(summary.n[summary.metric == "accuracy"]))
        print(
            f"{asked:g} min: {wall:.0f} s ({wall / 60 / asked - 1:+.0%}), with {cpu:.0f} s of CPU, "
            f"for {images} images",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
