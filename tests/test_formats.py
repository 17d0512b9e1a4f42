"""Data as it is published: parquet, arrays, tars, IDX, CIFAR, Kaggle's sheets and loaders."""

import io
import os
import pickle
import re
import tarfile
import zipfile
from collections import Counter
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torchvision
import webdataset
from numpy.lib import format as npy
from PIL import Image
from published import (
    NAMES,
    NET,
    as_tensor,
    contents,
    examples,
    holds,
    hugging_face,
    idx,
    opened,
    parquet,
    pictures,
    png,
    tar,
)
from torch.nn.functional import cross_entropy
from torch.utils import data as loading
from torchvision.transforms.functional import to_tensor
from toys import exact_distances, run, run_unanalysed, value

from brittle import BrittleError
from brittle.config.settings import gather_settings
from brittle.core import limits

pytestmark = pytest.mark.usefixtures("no_report")

IMAGES, LABELS = examples()
NAMED = [NAMES[label] for label in LABELS]
MODEL = {"m": {"model": NET, "classes": NAMES, "size": 8}}


def test_the_same_200_images_give_the_same_verdicts_in_every_form():
    images, labels = examples(200)
    for row, (image, label) in enumerate(zip(images, labels, strict=True)):
        Path("files", NAMES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"files/{NAMES[label]}/{row}.png")
    np.savez("set.npz", images=images.transpose(0, 3, 1, 2), labels=labels)
    np.savez_compressed("small.npz", images, labels)
    np.save("images.npy", images)
    np.save("labels.npy", labels)
    tensors = as_tensor(images), torch.tensor(labels)
    loader = loading.DataLoader(loading.TensorDataset(*tensors), 64, shuffle=True, drop_last=True)
    forms = ["files", parquet("set.parquet", images, 64, label=labels), "set.npz", "small.npz"]
    forms += ["images.npy", tar("set.tar", images, cls=labels), loader]

    def verdicts(data):
        rows = run_unanalysed(MODEL, data, "fgsm,pgd", eps="0.5/255,1/255,2/255").records
        rows = rows.assign(image=[int(Path(image).stem) for image in rows.image])
        return rows.set_index(["study", "eps", "image"]).sort_index()[["label", "correct"]]

    expected = verdicts(tensors)
    robust = exact_distances(NET, *tensors, "linf") > 1 / 255
    assert 40 < robust.sum() < 160
    assert expected.loc["pgd", 1 / 255].correct[robust].all()
    clean = tensors[0].clone().requires_grad_()
    (slope,) = torch.autograd.grad(cross_entropy(NET(clean), tensors[1]), clean)
    by_hand = NET(clean + slope.sign() / 255).argmax(1) == tensors[1]
    assert list(expected.loc["fgsm", 1 / 255].correct) == by_hand.tolist()
    for data in forms:
        pd.testing.assert_frame_equal(verdicts(data), expected, obj=str(data))


@pytest.mark.parametrize("form", ["set.parquet", "set.npz", "set.tar"])
def test_a_limit_samples_every_class_and_the_folder_grows(form):
    images, labels = examples(80)
    parquet("set.parquet", images, label=labels)
    np.savez_compressed("set.npz", x=images, y=labels)
    tar("set.tar", images, cls=labels)
    few = run_unanalysed(MODEL, form, "clean", limit=20, out="run").records
    for label, count in Counter(labels).items():
        assert abs((few.label == label).sum() - count / 4) <= 1
    more = run_unanalysed(MODEL, form, "clean", out="run").records
    assert list(more.image[:20]) == list(few.image)
    assert (len(more), more.correct.all()) == (80, True)


def test_parquet_is_read_as_datasets_reads_it():
    exif, turned = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.fromarray(IMAGES[0]).save(turned, "jpeg", exif=exif)
    Image.fromarray(IMAGES[1]).save(beside := Path("beside.png").resolve())
    cells = [{"bytes": turned.getvalue(), "path": "a.jpg"}, {"bytes": None, "path": str(beside)}]
    cells.append({"bytes": png(IMAGES[2, ..., 0]), "path": None})
    features = datasets.Features(img=datasets.Image(), kind=datasets.ClassLabel(names=NAMES))
    features["id"] = datasets.Value("int64")
    table = datasets.Dataset.from_dict({"img": cells, "kind": [3, 0, 1], "id": [0, 1, 2]}, features)
    table.to_parquet("set.parquet")
    theirs = np.stack([row["img"].convert("RGB") for row in table])
    assert holds("set.parquet", theirs, features["kind"].int2str([3, 0, 1]))
    source = opened("set.parquet")
    assert [source.read(item)[0].mode for item in source.items] == ["RGB", "RGB", "L"]
    assert holds(table, theirs, ["bee", "doe", "ant"], image_column="img", label_column="kind")


def test_parquet_without_metadata_or_with_unlabelled_rows():
    frame = pd.DataFrame({"photo": map(png, IMAGES), "Label": pd.Categorical(NAMED)})
    frame.to_parquet("pandas.parquet")
    assert holds("pandas.parquet", IMAGES, NAMED)
    parquet("some.parquet", IMAGES, label=[-1, None, *LABELS[2:]])
    assert holds("some.parquet", IMAGES[2:], NAMED[2:])
    assert opened("some.parquet").notes == ["Rows without a label were left out: 2 of 12."]
    assert holds(parquet("none.parquet", IMAGES, label=[-1] * 12), IMAGES, [None] * 12)


def test_an_unnamed_model_takes_the_files_own_order_of_classes():
    for names in (NAMES, ["1", "2", "3", "4"]):
        parquet("set.parquet", IMAGES, names=names, label=LABELS)
        assert value(run(NET, "set.parquet", "clean", size=8), "clean", "accuracy") == [1]


def test_an_ambiguous_column_lists_the_choices_and_the_setting_picks(command):
    parquet("set.parquet", IMAGES, coarse_label=LABELS // 2, fine_label=LABELS)
    with pytest.raises(BrittleError, match="--label-column: coarse_label, fine_label, or none"):
        opened("set.parquet")
    with pytest.raises(BrittleError, match=r"no image column 'photo'.*--image-column: image"):
        opened("set.parquet", image_column="photo")
    assert holds("set.parquet", IMAGES, [None] * 12, label_column="none")
    Path("net.py").write_text("from published import NET\ndef build(): return NET")
    flags = ["compare", "net.py:build", "--data", "set.parquet", "--size", 8, "--study", "clean"]
    for column in ("fine_label", "none"):
        status, _, err = command(*flags, "--label-column", column)
        assert status == 0, err
    assert len(list(Path("runs").iterdir())) == 2


def test_a_setting_that_the_data_has_no_use_for_is_refused():
    np.savez("set.npz", x=IMAGES, y=LABELS)
    for data in (parquet("set.parquet", IMAGES, label=LABELS), "set.npz", as_tensor(IMAGES), None):
        with pytest.raises(BrittleError, match="--split doesn't apply"):
            opened(data, split="test")


def test_a_folder_of_shards_never_mixes_its_splits():
    parquet("set/data/train-00000-of-00001.parquet", IMAGES[:3], label=LABELS[:3])
    for shard, rows in enumerate((slice(7), slice(7, 12))):
        parquet(f"set/data/test-0000{shard}-of-00002.parquet", IMAGES[rows], label=LABELS[rows])
    Image.new("RGB", (8, 8)).save("set/banner.png")
    assert holds("set", IMAGES, NAMED)
    assert "data/test was read, and not data/train" in opened("set").notes[0]
    assert holds("set", IMAGES[:3], NAMED[:3], split="train")
    parquet("set/data/validation-00000-of-00002.parquet", IMAGES[:2], label=LABELS[:2])
    with pytest.raises(BrittleError, match="--split: data/test, data/train, data/validation"):
        opened("set")
    assert holds("set", IMAGES, NAMED, split="test")


def test_files_that_may_be_separate_sets_are_not_joined_unasked():
    for name, rows in (("0000", slice(5)), ("0001", slice(5, 12))):
        parquet(f"numbered/{name}.parquet", IMAGES[rows], label=LABELS[rows])
        parquet(
            f"named/{'noisy' if rows.start else 'clean'}.parquet", IMAGES[rows], label=LABELS[rows]
        )
    assert holds("numbered", IMAGES, NAMED)
    with pytest.raises(BrittleError, match="--split: clean, noisy, or all"):
        opened("named")
    assert holds("named", IMAGES, NAMED, split="all")


def test_shards_that_number_their_classes_differently_go_by_name():
    parquet("set/part-2.parquet", IMAGES[:5], label=LABELS[:5])
    parquet("set/part-10.parquet", IMAGES[5:], names=NAMES[::-1], label=3 - LABELS[5:])
    assert holds("set", IMAGES, NAMED)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "arrays",
    [
        {"x": IMAGES, "y": LABELS[:, None]},
        {"X": np.asfortranarray(IMAGES), "Y": np.eye(4)[LABELS]},
        {"data": as_tensor(IMAGES).numpy().astype(">f4"), "targets": LABELS.astype(float)},
        {"x_train": IMAGES[::-1], "y_train": LABELS[::-1], "x_test": IMAGES, "y_test": LABELS},
        {"val_images": IMAGES, "val_labels": LABELS, "ids": np.arange(12)},
    ],
    ids=["column", "one-hot", "big-endian", "keras", "medmnist"],
)
def test_arrays_are_read_however_they_were_saved(save, arrays):
    save("set.npz", **arrays)
    assert holds("set.npz", IMAGES, LABELS)
    Path("set").mkdir()
    for name, array in arrays.items():
        np.save(f"set/{name}.npy", array)
    assert holds("set", IMAGES, LABELS)


@pytest.mark.parametrize("kind", [np.int64, np.float32, np.uint16])
def test_arrays_from_0_to_255_of_another_type_give_the_same_records(kind):
    np.savez("set.npz", x=IMAGES.astype(kind), y=LABELS, classes=NAMES)
    records = run(MODEL, "set.npz", "fgsm").records
    assert records.equals(run(MODEL, (as_tensor(IMAGES), LABELS), "fgsm").records)


def test_an_array_without_channels_is_grey_and_finds_its_own_labels():
    for name, array in {"x_test": IMAGES[..., 0], "y_test": NAMED, "y_train": LABELS}.items():
        np.save(name, array)
    images, labels = contents("x_test.npy", (1, 8, 8))
    assert torch.equal(images, as_tensor(IMAGES[..., :1]))
    assert (labels, opened("x_test.npy").shape) == (NAMED, (1, 8, 8))
    assert contents("x_test.npy", label_column="y_train.npy")[1] == list(LABELS)


@pytest.mark.parametrize("images", ["npy", "npz"])
@pytest.mark.parametrize("labels", ["npy", "npz"])
def test_labels_may_be_in_a_second_file(images, labels):
    save = {"npy": np.save, "npz": np.savez_compressed}
    for split, step in (("train", -1), ("test", 1)):  # as KMNIST is published
        save[images](f"k-{split}-imgs", IMAGES[::step])
        save[labels](f"k-{split}-labels", LABELS[::step])
    np.savez("other.npz", x=IMAGES, labels=3 - LABELS)
    file = f"k-test-imgs.{images}"
    assert holds(file, IMAGES, LABELS)
    assert holds(file, IMAGES, LABELS[::-1], label_column=f"k-train-labels.{labels}")
    assert holds(file, IMAGES, [None] * 12, label_column="none")
    Path("other.npz").unlink()
    assert holds(".", IMAGES, LABELS)
    Path(f"k-test-labels.{labels}").rename(f"truth.{labels}")
    with pytest.raises(BrittleError, match="--label-column: k-train-labels, truth"):
        opened(file)
    assert holds(file, IMAGES, LABELS, label_column="truth")


def test_a_folder_of_archives_and_labels_that_cannot_be_read():
    np.savez("train.npz", x=IMAGES[::-1], y=LABELS[::-1])
    np.savez("test.npz", x=IMAGES, y=LABELS, classes=NAMES)
    assert holds(".", IMAGES, NAMED)
    np.savez("images.npz", IMAGES)
    assert holds("images.npz", IMAGES, [None] * 12)
    np.savetxt("labels.txt", LABELS)
    with pytest.raises(BrittleError, match=r"labels\.txt may hold the labels"):
        opened("images.npz")
    Path("labels.npz").write_bytes(Path("test.npz").read_bytes()[:99])
    with pytest.raises(BrittleError, match=r"labels\.npz is cut off"):
        opened("images.npz")


def test_an_ambiguous_layout_lists_the_choices_and_the_setting_picks():
    np.save("x.npy", thin := IMAGES[:, :3])
    with pytest.raises(BrittleError, match="--data-layout: nchw or nhwc"):
        opened("x.npy")
    assert torch.equal(contents("x.npy", (3, 3, 8), data_layout="nhwc")[0], as_tensor(thin))
    assert torch.equal(
        contents("x.npy", (3, 8, 3), data_layout="nchw")[0], torch.tensor(thin) / 255
    )


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": IMAGES.reshape(12, -1)}, r"no array of images.*x \(12, 192\)"),
        ({"x": IMAGES[0]}, "not a set of images"),
        ({"x": IMAGES[:0]}, "holds no images"),
        ({"x": IMAGES.astype(object)}, "pickled Python objects"),
        ({"x": IMAGES / 64 - 2, "y": LABELS}, "look normalised"),
        ({"a": IMAGES, "b": LABELS[1:]}, "there are 12 images"),
        ({"x": IMAGES, "y": np.ones((12, 4))}, "not one-hot"),
        ({"x": IMAGES, "y": LABELS + 0.5}, "one class number"),
        ({"x": IMAGES, "y": LABELS % 2 * 2 - 1}, "are -1 and 1"),
        ({"clean": IMAGES, "noisy": IMAGES}, "--image-column: clean, noisy"),
        ({"x": IMAGES, "fine": LABELS, "coarse": LABELS}, "--label-column: fine, coarse"),
    ],
)
def test_arrays_that_cannot_be_used_get_their_cause(arrays, message):
    np.savez("set.npz", **arrays)
    with pytest.raises(BrittleError, match=message) as error:
        contents("set.npz")
    assert "set.npz" in str(error.value)


@pytest.mark.parametrize("file", ["set.tar", "set.tar.gz"])
def test_a_tar_is_read_as_webdataset_reads_it(file):
    keys = [f"v1.0/n{row:03}" for row in range(12)]
    tar(file, IMAGES, keys, cls=LABELS, json=[{"label": name} for name in NAMED])
    theirs = list(webdataset.WebDataset(file, shardshuffle=False).decode("rgb8"))
    assert holds(file, np.stack([row["png"] for row in theirs]), [row["cls"] for row in theirs])
    assert [item.id for item in opened(file).items] == [row["__key__"] for row in theirs]
    assert holds(file, IMAGES, NAMED, label_column="label")


def test_tars_with_other_members_and_repeated_keys():
    Path("set").mkdir()
    for shard, rows in enumerate((slice(6), slice(6, 12))):
        members = {"txt": NAMED[rows], "mask.png": IMAGES[rows] // 2}
        tar(f"set/val-00{shard}.tar", IMAGES[rows], **members)
    with pytest.raises(BrittleError, match="--label-column: txt"):
        opened("set")
    with pytest.raises(BrittleError, match=r"--image-column: mask\.png, png"):
        opened("set", label_column="txt")
    choices = {"label_column": "txt", "image_column": "png"}
    assert holds("set", IMAGES, NAMED, **choices)
    assert len({item.id for item in opened("set", **choices).items}) == 12


def test_a_tars_keys_may_hold_dots():
    keys = [f"scan.{row // 2}.{row % 2}" if row else "plain" for row in range(12)]
    assert holds(tar("set.tar", IMAGES, keys, cls=LABELS), IMAGES, LABELS)
    assert [item.id for item in opened("set.tar").items] == keys


def test_no_member_of_an_archive_is_written_by_its_name(tmp_path, monkeypatch):
    (inner := tmp_path / "a/b").mkdir(parents=True)
    monkeypatch.chdir(inner)
    monkeypatch.setattr("tempfile.tempdir", str(inner))
    keys = [f"{('..', tmp_path)[row % 2]}/escaped{row}" for row in range(12)]
    tar("set.tar", IMAGES, keys, cls=LABELS)
    np.savez_compressed("set.npz", **{"../escaped": IMAGES, "y": LABELS})
    for data in ("set.tar", "set.npz"):
        out = inner / "runs" / data
        assert len(run(MODEL, data, "fgsm", eps=0.1, export="png", out=out).records) == 24
    files = {file for file in tmp_path.rglob("*") if file.is_file()}
    outside = {file for file in files if not file.is_relative_to(inner / "runs")}
    assert outside == {inner / "set.tar", inner / "set.npz"}
    assert not any(re.fullmatch(r"escaped\d*", file.stem) for file in files)


def test_a_tar_of_class_folders_is_not_taken_for_unlabelled_images():
    tar("set.tar", IMAGES, [f"{name}/{row}" for row, name in enumerate(NAMED)])
    with pytest.raises(BrittleError, match=r"folders of images.*Unpack it"):
        opened("set.tar")


def test_idx_files_are_read_as_torchvision_reads_them():
    for split, step in (("train", -1), ("t10k", 1)):
        for suffix in ("", ".gz"):
            idx(f"MNIST/raw/{split}-images-idx3-ubyte{suffix}", IMAGES[::step, ..., 0])
            idx(f"MNIST/raw/{split}-labels-idx1-ubyte{suffix}", LABELS[::step])
    for data, split in (
        ("MNIST", None),
        ("MNIST/raw/t10k-images-idx3-ubyte.gz", None),
        (".", "train"),
    ):
        theirs = torchvision.datasets.MNIST(".", split == "train", to_tensor)
        images, labels = contents(data, (1, 8, 8), split=split)
        assert torch.equal(images, torch.stack([image for image, _ in theirs]))
        assert labels == theirs.targets.tolist()


PLANES = np.random.default_rng(0).integers(0, 256, (12, 3072), np.uint8)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("kind", [torchvision.datasets.CIFAR10, torchvision.datasets.CIFAR100])
def test_cifars_pickles_are_read_as_torchvision_reads_them(kind, protocol, monkeypatch):
    (folder := Path(kind.base_folder)).mkdir()
    Path(kind.filename).write_bytes(b"the archive")
    for shift, (name, _) in enumerate(kind.train_list + kind.test_list):
        labels = np.roll(LABELS, shift).tolist()
        columns = {"coarse_labels": [0] * 12, "fine_labels": labels}
        batch = {"data": PLANES + shift} | ({"labels": labels} if "batch" in name else columns)
        (folder / name).write_bytes(pickle.dumps(batch, protocol))
    (folder / kind.meta["filename"]).write_bytes(pickle.dumps({kind.meta["key"]: NAMES}, protocol))
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)
    for split in (None, "train"):
        theirs = kind(".", split == "train", to_tensor)
        images, labels = contents(".", (3, 32, 32), split=split)
        assert torch.equal(images, torch.stack([image for image, _ in theirs]))
        assert labels == [theirs.classes[label] for label in theirs.targets]


def test_a_batch_as_python_2_pickled_it():
    def text(content):
        return b"T" + len(content).to_bytes(4, "little") + content

    dtype = b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
    dtype += b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
    array += b"(K\x01K\x02M\x00\x0c\x86" + dtype + b"\x89" + text(PLANES[:2].tobytes()) + b"tb"
    content = b"\x80\x02}(" + text(b"data") + array + text(b"labels") + b"](K\x03K\x01eu."
    Path("test_batch").write_bytes(content)
    images, labels = contents("test_batch", (3, 32, 32))
    assert torch.equal(images.flatten(1), torch.tensor(PLANES[:2]) / 255)
    assert labels == [3, 1]


def test_cifars_binary_records():
    Path("test_batch.bin").write_bytes(np.c_[LABELS, PLANES].astype(np.uint8).tobytes())
    Path("batches.meta.txt").write_text("\n".join(NAMES) + "\n\n")
    Path("test.bin").write_bytes(np.c_[3 - LABELS, LABELS, PLANES].astype(np.uint8).tobytes())
    for file, expected in (("test_batch.bin", NAMED), ("test.bin", list(LABELS))):
        images, labels = contents(file, (3, 32, 32))
        assert torch.equal(images.flatten(1), torch.tensor(PLANES) / 255)
        assert labels == expected
    assert contents("test.bin", label_column="coarse_labels")[1] == list(3 - LABELS)


def test_code_in_a_cifar_batch_never_runs():
    class Writes:
        def __reduce__(self):
            return self.call

    for call in ((os.mkdir, ("ran",)), (np.save, ("ran", 1))):
        Writes.call = call
        Path("test_batch").write_bytes(pickle.dumps({"data": Writes(), "labels": [0]}))
        with pytest.raises(BrittleError, match=r"test_batch is .* not a CIFAR batch"):
            opened("test_batch")
    assert os.listdir() == ["test_batch"]


def corrupted(name, wrong):
    """Five severities of IMAGES. At severity s, the first wrong(s) have the last image's class."""
    last = IMAGES[-1] + np.arange(1, 6, dtype=np.uint8)[:, None, None, None]
    assert set(NET(as_tensor(last)).argmax(1).tolist()) == {LABELS[-1]}
    parts = [np.r_[last[: wrong(s)], IMAGES[wrong(s) :]] for s in range(1, 6)]
    np.save(f"{name}.npy", np.concatenate(parts))


@pytest.mark.parametrize("repeats", [1, 5])
def test_cifar_10_cs_arrays_give_each_severity_its_own_rows(repeats):
    corrupted("fog", lambda severity: severity)
    corrupted("snow", lambda severity: 6 - severity)
    np.save("labels.npy", np.tile(LABELS, repeats).astype(np.uint8))
    assert LABELS[-1] not in LABELS[:5]
    expected = {f"fog/{s}": 1 - s / 12 for s in range(1, 6)}
    for data, more in (
        ("fog.npy", {}),
        (".", {f"snow/{s}": 1 - (6 - s) / 12 for s in range(1, 6)}),
    ):
        summary = run(NET, data, "corruptions").summary
        found = summary[(summary.metric == "accuracy") & summary.condition.str.contains("/")]
        assert dict(zip(found.condition, found.value, strict=True)) == pytest.approx(
            expected | more
        )
        assert "clean" not in set(summary.study)


def test_corrupted_arrays_that_cannot_be_used_get_their_cause():
    corrupted("fog", lambda _: 0)
    with pytest.raises(BrittleError, match=r"labels beside them, in labels\.npy"):
        opened(".")
    np.save("labels.npy", np.repeat(LABELS, 5))
    with pytest.raises(BrittleError, match="don't repeat five times"):
        opened(".")
    np.save("labels.npy", np.tile(LABELS, 5))
    with pytest.raises(BrittleError, match="no clean images to attack"):
        run(NET, ".", "pgd")
    with pytest.raises(BrittleError, match="no array for snow/1"):
        run(NET, ".", "corruptions", settings={"corruptions.names": "fog,snow"})
    np.save("snow.npy", IMAGES[:10])
    with pytest.raises(BrittleError, match=r"snow\.npy is an array"):
        opened(".")


@pytest.mark.parametrize(
    ("name", "header", "row", "folder"),
    [
        ("labels.csv", "image,label", "{0},{1}", "."),
        ("labels.csv", "id,breed", "{0},{1}", "images"),
        ("train.csv", "image_id,label", "{0}.png,{1}", "train_images"),
        ("trainLabels.csv", "Id;Category;Usage", "{0};{1};Public", "train/train"),
        ("train.csv", ",id,file_name,target", "{0},x{0},{0}.png,{1}", "train"),
        ("labels.csv", "id,class_name,remarks", "{0}.0,{1},blurred", "."),
        ("labels.csv", "name,label", "{0},{1}", "."),
        ("labels.csv", "id,name,category", "x{0},{0}.png,{1}", "."),
        ("labels.csv", "photo,class", "{0}.png,{1}", "."),
        ("labels.csv", "file,name", "{0}.png,{1}", "."),
        ("val.txt", "", "{0}.png {1}", "val"),
    ],
)
def test_a_kaggle_style_sheet_finds_its_images(name, header, row, folder):
    pictures(folder, IMAGES)
    if "train" in name:
        pictures("test", IMAGES[::-1])
    Path(name).write_text("\n".join([header, *(row.format(*each) for each in enumerate(NAMED))]))
    assert holds(name, IMAGES, NAMED)


def test_an_ambiguous_sheet_lists_the_choices_and_the_settings_pick():
    pictures("a", IMAGES)
    pictures("b", IMAGES[::-1])
    rows = [f"{row},{name},7" for row, name in enumerate(NAMED)]
    Path("s.csv").write_text("\n".join(["Photo,Animal,Age", *rows]))
    choices = {}
    for message, pick in (
        ("--image-column", {"image_column": "Photo"}),
        ("--label-column: animal, age", {"label_column": "Animal"}),
        ("--split: a, b", {"split": "a"}),
    ):
        with pytest.raises(BrittleError, match=message):
            opened("s.csv", **choices)
        choices |= pick
    assert holds("s.csv", IMAGES, NAMED, **choices)
    pictures("a", IMAGES[:1], "jpg")
    with pytest.raises(BrittleError, match=r"may be 0\.jpg or 0\.png"):
        opened("s.csv", **choices)
    Path("s.csv").write_text("image,label\nb/1,ant\nb/1.png,bee")
    with pytest.raises(BrittleError, match="on lines 2 and 3"):
        opened("s.csv")


def test_a_folder_of_images_with_labels_in_a_file_is_not_one_class():
    pictures("val/images", IMAGES)
    rows = [f"{row}.png\t{name}\t0\t0\t7\t7\n" for row, name in enumerate(NAMED)]
    Path("val/val_annotations.txt").write_text("".join(rows))
    assert holds("val", IMAGES, NAMED)
    assert holds(".", IMAGES, NAMED, split="val")
    Path("val/val_annotations.txt").rename("val/truth.txt")
    with pytest.raises(BrittleError, match=r"not like classes.*truth\.txt has the labels"):
        run(MODEL, "val", "clean")


@pytest.mark.parametrize(
    ("heading", "cells"),
    [("score", LABELS), ("width", LABELS), ("prediction", NAMED), ("blur", LABELS / 4)],
)
def test_a_sheets_only_other_column_need_not_be_its_labels(heading, cells):
    pictures(".", IMAGES)
    pd.DataFrame({"image": range(12), heading: cells}).to_csv("s.csv", index=False)
    with pytest.raises(BrittleError, match=f"--label-column: {heading}, or none"):
        opened("s.csv")
    assert holds("s.csv", IMAGES, [None] * 12, label_column="none")
    pd.DataFrame({"id_code": range(12), "diagnosis": LABELS}).to_csv("s.csv", index=False)
    assert holds("s.csv", IMAGES, map(str, LABELS))


@pytest.mark.parametrize(
    ("name", "row"),
    [("l.csv", "{},ant"), ("notes/val.txt", "{}.png 0"), ("m.jsonl", '{{"file_name": "{}.png"}}')],
)
def test_a_folder_is_not_read_without_the_sheet_that_lists_its_images(name, row):
    pictures("set", IMAGES)
    Path("set/notes").mkdir()
    Path("set/results.csv").write_text("epoch,loss\n1,0.5\n" + "99,0.25\n" * 9)
    assert holds("set", IMAGES[[0, 1, 10, 11, *range(2, 10)]], [None] * 12)
    Path("set", name).write_text("\n".join(map(row.format, range(12))))
    with pytest.raises(BrittleError, match=f"{name} may hold the labels.*--label-column none"):
        opened("set")
    assert not opened("set", label_column="none").labelled


def test_class_folders_are_refused_only_if_their_sheet_says_otherwise():
    for name in ("ant", "bee"):
        pictures(f"set/{name}", IMAGES[:2])
    Path("set/LICENSE.txt").write_text("ant/0.png by somebody")
    rows = "image,label\nant/0.png,0\nant/1.png,0\nbee/0.png,1\nbee/1.png,1"
    Path("set/labels.csv").write_text(rows)
    assert len(opened("set").items) == 4
    for other in (rows[:-1] + "0", rows.rpartition("\n")[0]):
        Path("set/labels.csv").write_text(other)
        with pytest.raises(BrittleError, match=r"labels\.csv may hold.*--label-column folder"):
            opened("set")
        assert opened("set", label_column="folder").classes == ("ant", "bee")


def test_a_data_frame_names_its_files_or_holds_its_images():
    pictures("images", IMAGES)
    frame = pd.DataFrame({"File": [f"images/{row}.png" for row in range(12)], "y": LABELS * 1.0})
    assert holds(frame.query("y > 0"), IMAGES[LABELS > 0], map(str, LABELS[LABELS > 0]))
    assert holds(frame.set_index("File"), IMAGES, map(str, LABELS))
    assert run_unanalysed(NET, frame, "clean", size=8).records.correct.all()
    for cells in (map(Image.fromarray, IMAGES), as_tensor(IMAGES).numpy()):
        held = pd.DataFrame({"photo": pd.Series(list(cells), dtype=object), "animal": NAMED})
        assert holds(held[2:], IMAGES[2:], NAMED[2:])
    frame.loc[7, "y"] = None
    with pytest.raises(BrittleError, match="row 7, has no label"):
        opened(frame[5:])
    with pytest.raises(BrittleError, match="Can't read images from a Series"):
        opened(frame.File[5:])


def test_a_dataset_leaves_out_unlabelled_rows_as_its_parquet_file_does():
    table = hugging_face(IMAGES, label=[-1, None, *LABELS[2:]])
    for data in (table, loading.Subset(table, range(12))):
        assert holds(data, IMAGES[2:], NAMED[2:])
        assert opened(data).notes == ["Rows without a label were left out: 2 of 12."]


@pytest.mark.parametrize("count", [2, 3, 12])
def test_a_grey_batch_needs_no_channel_axis(count):
    grey, labels = IMAGES[:count, ..., 0], LABELS[:count]
    for data in (
        (grey, labels),
        (torch.tensor(grey) / 255, labels.tolist()),
        (list(grey), pd.Series(labels, range(5, 5 + count))),
        loading.TensorDataset(torch.tensor(grey), torch.tensor(labels)),
    ):
        images, found = contents(data, (1, 8, 8))
        assert torch.equal(images, as_tensor(grey[..., None]))
        assert found == list(labels)


def test_one_colour_image_is_no_grey_batch():
    for image in (IMAGES[0], as_tensor(IMAGES)[0]):
        with pytest.raises(BrittleError, match="may be one image"):
            opened(image)


def test_a_loader_gives_its_samplers_rows_through_its_collate_function():
    pairs = loading.TensorDataset(as_tensor(IMAGES), torch.tensor(LABELS))
    rows = [1, 4, 5, 11]
    for how in (
        {"sampler": loading.SubsetRandomSampler(rows)},
        {"batch_sampler": [[11, 1], [4, 5]]},
    ):
        assert holds(loading.DataLoader(pairs, **how), IMAGES[rows], LABELS[rows])

    def collate(batch):
        mirrored = torch.stack([to_tensor(row["image"]).flip(2) for row in batch])
        return {"pixel_values": mirrored, "labels": torch.tensor([row["label"] for row in batch])}

    loader = loading.DataLoader(hugging_face(IMAGES, None, label=LABELS), 5, collate_fn=collate)
    assert holds(loader, IMAGES[:, :, ::-1].copy(), LABELS)
    drawing = loading.RandomSampler(range(1000), num_samples=12)
    with pytest.raises(BrittleError, match="other images each time"):
        opened(loading.DataLoader(pairs, sampler=drawing))
    stream = webdataset.WebDataset(tar("set.tar", IMAGES), shardshuffle=False)
    with pytest.raises(BrittleError, match="is a stream"):
        opened(loading.DataLoader(stream))


def test_a_hub_id_in_a_settings_file_is_not_a_path(tmp_path):
    (tmp_path / "conf/photos").mkdir(parents=True)
    for written, meant in (("owner/set", "owner/set"), ("photos/val", "conf/photos/val")):
        Path("conf/run.toml").write_text(f'data = "{written}"')
        assert Path(gather_settings(config="conf/run.toml").data) == Path(meant)


def write(file):
    if file.endswith(".parquet"):
        parquet(file, IMAGES, label=LABELS)
    elif ".tar" in file:
        tar(file, IMAGES, cls=LABELS)
    elif "idx" in file:
        idx(file, IMAGES[..., 0])
    elif file.endswith(".npz"):
        (np.savez_compressed if "small" in file else np.savez)(file, x=IMAGES, y=LABELS)
    elif file.endswith(".npy"):
        np.save(file, np.tile(IMAGES, (5, 1, 1, 1)))
    elif file.endswith(".bin"):
        Path(file).write_bytes(np.c_[LABELS, PLANES].astype(np.uint8).tobytes()[: 11 * 3073])
    else:
        Path(file).write_bytes(pickle.dumps({"data": PLANES, "labels": LABELS.tolist()}))


FILES = "a.parquet a.npz small.npz a.npy fog.npy a.tar a.tar.gz test_batch test_batch.bin"


@pytest.mark.parametrize("file", [*FILES.split(), "a-images-idx3-ubyte", "a-images-idx3-ubyte.gz"])
def test_a_cut_off_empty_or_foreign_file_is_refused_by_name(file):
    write(file)
    whole = Path(file).read_bytes()
    damaged = {whole[: int(share * len(whole))]: "cut off" for share in (0.002, 0.1, 0.5, 0.9)}
    damaged |= {b"": "is empty", b"<html>Sign in</html>" * 40: "damaged or not"}
    damaged[b"version https://git-lfs.github.com/spec/v1\n"] = "git lfs pull"
    for content, cause in damaged.items():
        Path(file).write_bytes(content)
        with pytest.raises(BrittleError, match=f"{file} .*{cause}"):
            run(MODEL, file, "corruptions", out="run")
        assert not Path("run").exists()


def test_a_tar_that_is_cut_between_two_samples_is_refused():
    with tarfile.open(tar("a.tar", IMAGES, cls=LABELS)) as archive:
        os.truncate("a.tar", archive.getmembers()[12].offset)
    with pytest.raises(BrittleError, match=r"a\.tar is cut off"):
        opened("a.tar")


def claim(stream, shape):
    npy.write_array_header_1_0(stream, {"descr": "|u1", "fortran_order": False, "shape": shape})


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((limits.ROWS + 1, 2, 2), "rows, more than the limit"),
        ((1, 20_000, 20_000), "limit of 4096"),
    ],
)
def test_an_oversized_array_is_refused_by_its_header(shape, message):
    with open("a.npy", "wb") as stream:
        claim(stream, shape)
    Path("a-idx3-ubyte").write_bytes(b"\0\0\x08\x03" + np.array(shape, ">u4").tobytes())
    for file in ("a.npy", "a-idx3-ubyte"):
        os.truncate(file, os.path.getsize(file) + int(np.prod(shape)))
        with pytest.raises(BrittleError, match=f"{file} .*{message}"):
            opened(file)


def test_oversized_archives_are_refused_before_they_are_unpacked(monkeypatch):
    with zipfile.ZipFile("a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        with archive.open("x.npy", "w") as stream:
            claim(stream, (10**6, 224, 224, 3))
        archive.getinfo("x.npy").file_size = 10**12
    (member := tarfile.TarInfo("0.png")).size = 10**10
    Path("a.tar").write_bytes(member.tobuf() + bytes(1024))
    for file in ("test_batch", "test_batch.bin"):
        Path(file).touch()
        os.truncate(file, 10**9)
    pq.write_table(pa.table({"image": [bytes(2 * 10**6)]}), "a.parquet")
    monkeypatch.setattr(limits, "PACKED_IMAGE_MB", 1)
    for file in ("a.npz", "a.tar", "test_batch", "test_batch.bin", "a.parquet"):
        with pytest.raises(BrittleError, match=f"{file}.* limit"):
            opened(file)


def test_a_broken_image_inside_a_file_is_named_with_the_file():
    tar("a.tar", [*IMAGES[:11], b"not a picture"], cls=LABELS)
    with pytest.raises(BrittleError, match=r"11: not an image .* \(in a\.tar\)"):
        run(MODEL, "a.tar", "clean")
    assert len(run(MODEL, "a.tar", "clean", skip_unreadable=True).records) == 11
