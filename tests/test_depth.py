"""Images with more than 8 bits a pixel keep their range, and stray files are counted."""

import struct
import tracemalloc
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from toys import colour_folders, linear, run

from brittle import BrittleError
from brittle.data import open_source
from brittle.data.pixels import decode
from brittle.data.stream import survey

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.usefixtures("no_report"),
]


def levels(bits, channels=1):
    """Six images, of which only the first is bright."""
    values = np.random.default_rng(0).integers(0, 2**bits // 20, (6, 8, 8, channels))
    values[0, 0, 0] = 2**bits - 1
    return values


def save(values, suffix="png", kind=np.uint16):
    Path("set").mkdir(exist_ok=True)
    for row, image in enumerate(values):
        assert cv2.imwrite(f"set/{row}.{suffix}", image[..., ::-1].astype(kind))
    return "set"


def seen(data, **arguments):
    """The 8-bit levels that an attack is shown."""
    shown = []

    def look(model, images, labels, eps):
        shown.extend(images)
        return images

    run(linear(), data, "clean", attacks={"look": look}, eps=0.1, size=8, **arguments)
    return {bytes((255 * x).round().byte().numpy()) for x in shown}


def eight_bit(values, bits):
    scaled = torch.tensor(values * 255 / (2**bits - 1)).round().byte().permute(0, 3, 1, 2)
    return {bytes(image.expand(3, 8, 8).contiguous().numpy()) for image in scaled}


@pytest.mark.parametrize(
    ("bits", "channels", "suffix", "kind"),
    [
        (12, 1, "png", np.uint16),
        (12, 3, "png", np.uint16),
        (12, 3, "tif", np.uint16),
        (10, 1, "tif", np.uint16),
        (8, 1, "tif", np.int32),
        (16, 1, "png", np.uint16),
    ],
)
def test_a_set_is_scaled_as_a_whole_by_the_bits_in_use(bits, channels, suffix, kind):
    values = levels(bits, channels)
    data = save(values, suffix, kind)
    if bits < 16:
        with pytest.raises(BrittleError, match=f"--bit-depth {bits} for {2**bits - 1}, or"):
            seen(data)
    assert seen(data, bit_depth=bits if bits < 16 else None) == eight_bit(values, bits)


def test_pictures_in_memory_are_scaled_too():
    pictures = [Image.fromarray(image[..., 0].astype(np.uint16)) for image in levels(12)]
    assert seen(pictures, bit_depth=12) == eight_bit(levels(12), 12)


def test_the_depth_is_the_same_at_any_limit_and_on_a_resume():
    values = levels(12)
    first = open_source(save(values)).shuffled(0)[0].id
    values = np.roll(values, int(first[0]) + 1, axis=0)  # the first to be drawn is dark
    with pytest.raises(BrittleError, match="brightest pixel found is 4095"):
        seen(save(values), limit=1)
    shown = seen("set", limit=1, bit_depth=12, out="run")
    assert shown | seen("set", out="run") == eight_bit(values, 12)
    with pytest.raises(BrittleError, match="the bit depth 12, not 16"):
        seen("set", bit_depth=16, out="run")


def test_an_array_is_8_bit_unasked_only_if_it_nearly_reaches_255():
    np.save("set.npy", levels(8, 3))
    assert seen("set.npy") == eight_bit(levels(8, 3), 8)
    for values in (levels(8, 3) // 15, levels(12, 3)):
        np.save("set.npy", values)
        with pytest.raises(BrittleError, match="--bit-depth"):
            seen("set.npy")


def test_a_given_depth_is_used_and_checked():
    assert seen(save(levels(12)), bit_depth=14) == eight_bit(levels(12), 14)
    with pytest.raises(BrittleError, match=r"0\.png: its pixels go beyond 10 bits"):
        seen("set", bit_depth=10)


def test_a_folder_that_had_no_deep_image_learns_its_depth_later():
    seen(save(levels(8)[:1], "bmp", np.uint8), out="run")
    with pytest.raises(BrittleError, match="--bit-depth 12"):
        seen(save(levels(12)), out="run")
    assert seen("set", bit_depth=12, out="run") == eight_bit(levels(12), 12)


def test_a_tiff_that_declares_12_bits_is_believed():
    tags = {256: 2, 257: 1, 258: 12, 259: 1, 262: 1, 273: 8, 278: 1, 279: 3}
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, number, 0) for tag, number in tags.items())
    header = b"II*\0" + struct.pack("<I", 12) + bytes.fromhex("fff40000")  # 4095 and 1024
    image = decode(header + struct.pack("<H", len(tags)) + entries + bytes(4))
    assert np.asarray(image)[0, :, 0].tolist() == [255, 64]


def test_files_that_were_passed_over_are_counted_and_thumbnails_are_not_images(tmp_path):
    root = colour_folders(tmp_path / "set", each=2)
    assert not open_source(root).notes
    strays = ["blue/scan.dcm", "red/a.tga", "red/nosuffix", "red/Thumbs.db", ".DS_Store"]
    for name in (*strays, "red/@eaDir/0.png/THUMB.jpg", "#recycle/old.png"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes((root / "red/0.png").read_bytes())
    source = open_source(root)
    assert len(source.items) == 6
    assert source.notes[0].endswith("The files are blue/scan.dcm, red/a.tga, red/nosuffix.")
    assert "3 in all" in source.notes[0]


def test_a_huge_file_is_judged_by_its_header():
    colour_folders(Path("set"), 1)
    with Path("set/red/huge.tif").open("wb") as file:
        file.truncate(2**27)
    tracemalloc.start()
    try:
        found = survey(source := open_source("set"), source.items)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()
    assert found.unreadable == {"red/huge.tif": "not an image in a format that Pillow reads"}


@pytest.mark.parametrize(("channels", "suffix"), [(1, "png"), (3, "png"), (3, "tif")])
def test_a_streamed_file_has_the_same_pixels_and_digest(channels, suffix, monkeypatch):
    save(levels(12, channels), suffix)
    (source := open_source("set")).depth.bits = 12
    whole = [source.read(item) for item in source.items]
    monkeypatch.setattr("brittle.data.source.WHOLE_BYTES", 0)
    assert [source.read(item) for item in source.items] == whole


@pytest.mark.parametrize(("error", "cause"), [(MemoryError, "memory"), (EOFError, "EOFError")])
def test_an_error_without_words_still_gives_a_cause(error, cause):
    source = open_source(colour_folders(Path("set"), 1))
    with mock.patch("brittle.data.source.view", side_effect=error):
        assert cause in survey(source, source.items).unreadable["red/0.png"]


def test_an_array_that_outgrew_the_folders_depth_is_other_data():
    np.save("set.npy", levels(10, 3))
    run(linear(), "set.npy", "clean", bit_depth=10, out="run")
    np.save("set.npy", levels(12, 3))
    with pytest.raises(BrittleError, match="on other data"):
        run(linear(), "set.npy", "clean", out="run")
