"""Input that is too large, a full disk, and names that try to be more than text."""

import errno
import os
import struct
import zlib
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image
from toys import labelled, linear, run, slow_but

from brittle import BrittleError
from brittle.core import limits


def png_claiming(side):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b"") + chunk(b"IEND", b"")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_huge_and_needle_thin_images_are_named_without_being_decoded(colours, command):
    Path("images/0/large.png").write_bytes(png_claiming(13_300))
    Path("images/0/vast.png").write_bytes(png_claiming(100_000))
    Image.new("L", (5000, 1)).save("images/0/needle.png")
    code, _, err = command("compare", *colours)
    assert code == 1
    assert err.count("larger than the limit of 175 megapixels") == 2
    assert "needle.png: one side is more than 1000 times" in err


@pytest.mark.parametrize(
    ("flag", "most"), [("--data", limits.SHEET_MB), ("--config", limits.SETTINGS_MB)]
)
def test_a_huge_sheet_or_settings_file_is_refused(flag, most, colours, command):
    Path("huge").touch()
    os.truncate("huge", most * 10**6 + 1)
    code, _, err = command("compare", *colours, flag, "huge")
    assert (code, f"huge is larger than {most} MB" in err) == (1, True)


@pytest.mark.parametrize("writes", slow_but([1, 3, 5, 8, 14], 3, 14))
def test_a_disk_that_fills_at_any_point_damages_nothing(writes, monkeypatch):
    given = {"models": linear(), "data": labelled(linear(), 10), "studies": "fgsm"}
    left = iter(range(writes))

    def fsync(_):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(BrittleError, match="No space left"):
            run(**given, out="run")
    pd.testing.assert_frame_equal(run(**given, out="run").records, run(**given).records)


def test_class_and_file_names_stay_text(colours, command, tmp_path):
    names = ["=cmd|<img src=x>", "$\\frac{$ \x1b[2J", "@[red]%&#"]
    for number, name in enumerate(names):
        Path(f"images/{number}/0.png").rename(f"images/{number}/a..<script>\x1b[2J.png")
        Path(f"images/{number}").rename(Path("images", name))
    classes = ", ".join(f'"{name.encode("unicode_escape").decode()}"' for name in names)
    table = f'[models.m]\nmodel = "colour.py:build"\nclasses = [{classes}]'
    Path("run.toml").write_text(table.replace("\\x1b", "\\u001b"))
    flags = ["--config", "run.toml", "--study", "classwise", "--eps", "0.1", "--export", "png"]
    code, out, err = command("compare", *colours[1:], *flags)
    assert code == 0, err
    assert names[2] in out
    assert "\x1b" not in out + err
    page = Path("run/report.html").read_text()
    assert page.count("<script>") == 1
    assert "<img src=x>" not in page
    assert "&lt;img src=x&gt;" in page
    assert f"'{names[0]}" in set(pd.read_csv("run/summary.csv").condition)
    assert r"@{[}red]\%\&\#" in Path("run/tables/classwise-linf-classes.tex").read_text()
    files = pd.read_parquet("run/records").query("file != ''").file
    assert len(files) == 18
    assert all((tmp_path / "run/adversarial") in Path("run", f).resolve().parents for f in files)


def test_code_in_a_checkpoint_folder_never_runs(colours, command):
    Path("hub").mkdir()
    Path("hub/evil.py").write_text("open('ran', 'w')")
    classes = '{"AutoConfig": "evil.Config", "AutoModelForImageClassification": "evil.Net"}'
    Path("hub/config.json").write_text(f'{{"model_type": "evil", "auto_map": {classes}}}')
    code, _, err = command("compare", "hub", *colours[1:])
    assert (code, "custom code" in err, Path("ran").exists()) == (1, True, False)
