"""Images, sheets and datasets as people really have them."""

import io
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset
from torchvision import datasets, transforms
from toys import COLOURS, colour_folders, colour_image, colour_model, labelled, linear, run, value

from brittle import BrittleError
from brittle.data import open_source
from brittle.data.pixels import ImageSpace, decode

NAMED = {"m": {"model": colour_model(), "classes": COLOURS, "size": 8}}


def saved(image, kind="png", **options):
    content = io.BytesIO()
    image.save(content, kind, **options)
    return content.getvalue()


def palette_with_transparency():
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 9, 9, 9])
    return saved(image, transparency=1)


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (saved(Image.new("L", (4, 4), 77)), (77, 77, 77)),
        (saved(Image.new("1", (4, 4), 1)), (255, 255, 255)),
        (saved(Image.new("RGB", (4, 4), (51, 102, 153)).convert("P")), (51, 102, 153)),
        (palette_with_transparency(), (255, 255, 255)),
        (saved(Image.new("RGBA", (4, 4), (0, 0, 255, 51))), (204, 204, 255)),
        (saved(Image.new("CMYK", (4, 4), (255, 0, 0, 0)), "jpeg", quality=100), (0, 255, 255)),
        (saved(Image.fromarray(np.full((4, 4), 100 * 257, np.uint16))), (100, 100, 100)),
    ],
    ids=["grey", "bilevel", "palette", "clear palette", "rgba", "cmyk", "16-bit"],
)
def test_images_are_read_as_a_viewer_shows_them(content, colour):
    assert decode(content).getpixel((1, 1)) == colour


def test_exif_rotation_is_applied():
    image, exif = Image.new("RGB", (4, 2)), Image.Exif()
    image.putpixel((0, 0), (255, 0, 0))
    exif[0x0112] = 6  # to be shown turned clockwise
    upright = decode(saved(image, exif=exif))
    assert (upright.size, upright.getpixel((1, 0))) == ((2, 4), (255, 0, 0))


def test_photographs_get_imagenets_resize_and_crop():
    photo = colour_image(0, size=(500, 375))
    standard = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224)])
    space = ImageSpace((3, 224, 224), 0.875)
    assert torch.equal(space.pixels(photo), transforms.ToTensor()(standard(photo)))
    sized = colour_image(0, size=(224, 224))
    assert torch.equal(space.pixels(sized), transforms.ToTensor()(sized))


def test_stray_files_are_ignored(tmp_path):
    root = colour_folders(tmp_path / "set", each=1)
    colour_image(0).save(root / "red" / "loud.JPEG")
    for stray in (".DS_Store", "Thumbs.db", "red/._0.png", "red/notes.txt", ".thumbs/a.png"):
        (root / stray).parent.mkdir(exist_ok=True)
        (root / stray).write_bytes(b"junk")
    found = [(item.id, item.label) for item in open_source(root).items]
    assert found == [
        ("blue/0.png", "blue"),
        ("green/0.png", "green"),
        ("red/0.png", "red"),
        ("red/loud.JPEG", "red"),
    ]


def test_unreadable_images_are_all_named_and_skipping_is_a_choice(tmp_path):
    root = colour_folders(tmp_path / "set", each=16)
    (root / "red/empty.png").touch()
    (root / "blue/cut.png").write_bytes((root / "blue/0.png").read_bytes()[:80])
    with pytest.raises(BrittleError, match="2 of 50 images") as error:
        run(NAMED, root, out="run")
    assert "red/empty.png: the file is empty" in str(error.value)
    assert "blue/cut.png" in str(error.value)
    assert not Path("run").exists()

    for _ in range(2):  # the second resumes
        results = run(NAMED | {"twin": NAMED["m"]}, root, "clean", skip_unreadable=True, out="run")
        assert list(results.records.groupby("model").size()) == [48, 48]
        assert any("unreadable, 2 in all" in note for note in results.notes)


def test_a_limit_is_nested_seeded_and_proportional():
    source = open_source((torch.zeros(200, 1, 2, 2), [0] * 100 + [1] * 60 + [2] * 40))
    order = source.shuffled(seed=0)
    assert Counter(item.label for item in order[:10]) == {0: 5, 1: 3, 2: 2}
    assert order == source.shuffled(seed=0) != source.shuffled(seed=1)
    data = labelled(linear())
    few, more = (set(run(linear(), data, "clean", limit=n).records.image) for n in (5, 12))
    assert (len(few), len(more)) == (5, 12)
    assert few < more


def test_a_flat_folder_scores_each_model_against_itself(tmp_path):
    results = run(NAMED, colour_folders(tmp_path / "set") / "green", eps=0.1)
    assert set(results.records.label) == {1}
    assert value(results, "pgd", "accuracy") == [0]
    assert any("no labels" in note for note in results.notes)


SHEET = "image,label\nred/0.png,red\nblue/1.png,blue\n"


@pytest.mark.parametrize(
    "text",
    [
        SHEET,
        "\ufeff" + SHEET.replace("\n", "\r\n"),
        SHEET.replace("\n", "\r"),
        SHEET.replace(",", ";"),
        SHEET.replace(",", "\t"),
        SHEET.replace(",", " , "),
        SHEET.replace("\n", "\n\n,\n"),
        SHEET.replace("\n", ",,\n"),
        SHEET.replace("image,label", "Image,LABEL"),
        SHEET.replace("/", "\\"),
        "sep=;\n" + SHEET.replace(",", ";"),
        "My labels,\n\n" + SHEET,
        ',label,note,image\n0,"red","a, b",./red/0.png\n1,blue,,blue/1.png',
    ],
)
def test_a_sheet_reads_the_same_however_it_was_saved(text, tmp_path):
    (sheet := tmp_path / "labels.csv").write_bytes(text.encode())
    found = [(item.id, item.label, Path(item.place)) for item in open_source(sheet).items]
    assert found == [
        ("red/0.png", "red", tmp_path / "red/0.png"),
        ("blue/1.png", "blue", tmp_path / "blue/1.png"),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"file,class\na.png,1", "needs a header row"),
        (b"image,label\n", "lists no images"),
        (b"image,label\na.png,\n", "line 2, has no label"),
        (b"image,label\na.png,1\n./a.png,2", "on lines 2 and 3"),
        (b"image,label\na.png,tench, Tinca", "more cells than the header"),
        (b'image,label\na.png,"cat\nb.png,dog\n', "quote that is not closed"),
        (b'image,label,note\na.png,1,"5 inch\nb.png,2,\n', "line 2, has a quote that is not"),
        (b"image,label,Label\na.png,1,2", "two columns"),
        ("image,label\né.png,1".encode("cp1252"), "CSV UTF-8"),
        (b"ImageId,TrueLabel\nabc,0", "counts from 1"),
    ],
)
def test_a_bad_sheet_gets_its_cause(content, message):
    Path("labels.csv").write_bytes(content)
    with pytest.raises(BrittleError, match=message):
        open_source("labels.csv")


def test_a_whole_number_has_one_spelling():
    cells = ["1E+01", "1.000000000000000000e+01", "10", "1.5E+00", "1e1"]
    rows = [f"{row}.png,{cell}" for row, cell in enumerate(cells)]
    Path("labels.csv").write_text("\n".join(["image,label", *rows]), encoding="utf-8")
    assert open_source("labels.csv").classes == ("1.5E+00", "10", "1e1")


def test_a_line_break_inside_quotes_is_a_space():
    Path("labels.csv").write_text('image,label,note\na.png,"great\ndane","x,\ny, z"\nb.png,pug,')
    assert [item.label for item in open_source("labels.csv").items] == ["great dane", "pug"]


def test_numbers_that_a_spreadsheet_wrote_as_decimals_are_numbers(tmp_path):
    colour_folders(tmp_path)
    Path("labels.csv").write_text("image;label\nred/0.png;0,0\ngreen/0.png;1.0\nblue/0.png;2")
    assert value(run(NAMED, "labels.csv", "clean"), "clean", "accuracy") == [1]


def test_tensors_that_look_normalised_are_refused_and_rounding_is_not():
    images, labels = labelled(linear())
    with pytest.raises(BrittleError, match="look normalised"):
        run(linear(), ((images - 0.5) / 0.1, labels))
    with pytest.raises(BrittleError, match="divide by 255"):
        run(linear(), (255 * images, labels))
    with pytest.raises(BrittleError, match="N × C × H × W"):
        run(linear(), (images.permute(0, 2, 3, 1), labels))
    images[:, 0, 0, :2] = torch.tensor([-1e-7, 1 + 1e-7])
    assert (run(linear(), (images, labels)).records.status == "ok").all()


@pytest.mark.parametrize(
    "form",
    [
        TensorDataset,
        lambda x, y: (x.numpy(), y.numpy()),
        lambda x, y: (x.double().requires_grad_(), y.tolist()),
        lambda x, y: list(zip(x, y, strict=True)),
        lambda x, y: [{"image": a, "label": b} for a, b in zip(x, y, strict=True)],
    ],
)
def test_every_form_of_data_in_memory_gives_the_same_records(form):
    data = labelled(linear())
    assert run(linear(), form(*data)).records.equals(run(linear(), data).records)


def test_an_image_folders_numbers_are_read_as_its_names(tmp_path):
    dataset = datasets.ImageFolder(colour_folders(tmp_path / "set"))  # numbers blue, green, red
    for data in (dataset, Subset(dataset, range(0, 18, 2))):
        assert value(run(NAMED, data, "clean"), "clean", "accuracy") == [1]


def test_random_augmentation_is_refused():
    class Noisy(Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return torch.rand(3, 8, 8), 0

    with pytest.raises(BrittleError, match="random augmentation"):
        run(linear(), Noisy())
    with pytest.raises(BrittleError, match="random augmentation"):
        run(linear(), DataLoader(Noisy()))


def test_a_link_back_up_the_tree_counts_nothing_twice(tmp_path):
    root = colour_folders(tmp_path / "set", each=2)
    (root / "red/loop").symlink_to(root)
    assert len(open_source(root).items) == 6


def test_a_relabelled_image_folder_is_read_as_it_answers(tmp_path):
    dataset = datasets.ImageFolder(colour_folders(tmp_path / "set"))
    dataset.samples[0] = (dataset.samples[0][0], 1)
    assert value(run(NAMED, dataset, "clean"), "clean", "accuracy") == [17 / 18]


def test_a_list_of_pictures_with_a_list_of_names():
    data = [colour_image(channel) for channel in range(3)], list(COLOURS)
    assert value(run(NAMED, data, "clean"), "clean", "accuracy") == [1]
