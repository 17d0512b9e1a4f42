"""Training rows are never scored unasked, however the data tells them from the others."""

from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from published import NAMES, NET, examples, holds, hugging_face, opened, parquet, pictures, png, tar
from toys import run_unanalysed

from brittle import BrittleError

IMAGES, LABELS = examples()
NAMED = [NAMES[label] for label in LABELS]
HELD = np.arange(12) % 3 == 0
FILES = [f"{row}.png" for row in range(12)]


def either(held_out, training):
    return [held_out if held else training for held in HELD]


def sheet(**columns):
    pictures(".", IMAGES)
    pd.DataFrame({"image": FILES, "label": NAMED} | columns).to_csv("labels.csv", index=False)
    return "labels.csv"


def frame(**columns):
    pictures(".", IMAGES)
    table = {"Image": map(Path, FILES), "Label": pd.Categorical(NAMED)}
    return pd.DataFrame(table | columns, index=range(99, 87, -1))


def table(**columns):
    pd.DataFrame({"image": map(png, IMAGES), "label": NAMED} | columns).to_parquet("set.parquet")
    return "set.parquet"


def arrays(**columns):
    np.savez("set.npz", x=IMAGES, y=NAMED, **columns)
    return "set.npz"


def members(**columns):
    return tar("set.tar", IMAGES, json=pd.DataFrame({"label": NAMED} | columns).to_dict("records"))


FORMS = {
    "sheet": sheet,
    "frame": frame,
    "parquet": table,
    "frame of bytes": lambda **columns: pd.read_parquet(table(**columns)),
    "dataset": lambda **columns: hugging_face(IMAGES, None, label=NAMED, **columns),
    "arrays": arrays,
    "tar": members,
}


def has_rows(data, rows, **choices):
    return holds(data, IMAGES[rows], np.array(NAMED)[rows], **choices)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "columns", [{"split": either("test", "train")}, {"is_valid": either(True, False)}], ids=str
)
def test_every_kind_of_table_gives_its_held_out_rows(form, columns):
    data = FORMS[form](**columns)
    assert has_rows(data, HELD)
    assert "was read, and not train" in opened(data).notes[0]
    assert has_rows(data, ~HELD, split="train")
    assert has_rows(data, slice(None), split="all")
    with pytest.raises(BrittleError, match=r"no split 'other'.*--split: .*train.*, or all"):
        opened(data, split="other")


@pytest.mark.parametrize(
    "columns",
    [
        {"Usage": either("PublicTest", "Training")},
        {"data set": either("DEV", "Train")},
        {"Teilmenge": either("val", "train")},
        {"subset": ["Test", "train", "TRAIN", "test ", *either("test", "train")[4:]]},
        {"partition": either("hold-out", "trainval")},
        {"origin": either("val2017", "train2017")},
        {"directory": either("test/all", "train/all")},
        {"mode": either("tst", "trn")},
        {"is_training_image": either(0, 1)},
        {"isTest": either("yes", "no")},
        {"validation": either(1.0, 0.0)},
        {"validation": either("1E+00", "0E+00")},
        {"test": either("x", "")},
        {"is_train": either(0, 1), "is_val": either(1, 0)},
        {"split": either("val", "train"), "is_valid": HELD, "fold": [0, 1] * 6},
    ],
    ids=lambda columns: "+".join(columns),
)
def test_a_split_column_has_any_usual_name_and_values(columns):
    assert has_rows(sheet(**columns), HELD)


@pytest.mark.parametrize(
    "columns",
    [
        {"vehicle": either("train", "bus")},
        {"status": either("valid", "invalid")},
        {"stage": either("I", "II")},
        {"test_result": either(1, 0)},
        {"fold_change": np.arange(12) / 4},
        {"note": either("test shot", "")},
        {"split": ["test"] * 12},
        {"is_train": [""] * 12},
        {"scan": [f"{split}_{row}" for row, split in enumerate(either("test", "train"))]},
    ],
    ids=lambda columns: "+".join(columns),
)
def test_other_columns_take_no_row_away(columns):
    assert has_rows(sheet(**columns), slice(None))


@pytest.mark.parametrize(
    ("columns", "message", "split"),
    [
        ({"fold": either(2, 0)}, "--split: 0, 2, or all", "2"),
        ({"Usage": ["PublicTest", "PrivateTest", "Training"] * 4}, "private_test", "PublicTest"),
        ({"is_valid": either("WAHR", "FALSCH")}, "--split: falsch, wahr", "WAHR"),
        ({"set": ["test", "val", "train"] * 4}, "--split: test, train, val", "test"),
        ({"split": ["test", "", "train"] * 4}, "line 3, has no 'split'", "test"),
        (
            {"old_split": either("train", "test"), "split": either("test", "train")},
            "old_split, split .*--split COLUMN=VALUE",
            "split=test",
        ),
    ],
)
def test_splits_that_leave_a_choice_are_refused_and_the_setting_picks(columns, message, split):
    with pytest.raises(BrittleError, match=message):
        opened(sheet(**columns))
    assert has_rows("labels.csv", HELD, split=split)


def test_rows_that_are_picked_by_another_column_are_still_held_out():
    old = np.arange(12) < 7
    data = sheet(is_valid=HELD, Camera=np.where(old, "old", "new"))
    assert has_rows(data, HELD & old, split="camera=old")
    assert has_rows(data, ~HELD, split="is_valid=False")


@pytest.mark.parametrize("form", ["sheet", "frame", "parquet"])
def test_a_flag_that_is_blank_throughout_holds_no_row_out(form):
    data = FORMS[form](is_valid=[np.nan] * 12)
    with pytest.raises(BrittleError, match=r"'is_valid' .* is blank.*--split all"):
        opened(data)
    assert has_rows(data, slice(None), split="all")
    assert has_rows(FORMS[form](is_valid=[np.nan] * 12, split=either("test", "train")), HELD)


@pytest.mark.parametrize("form", ["sheet", "parquet", "arrays"])
def test_a_folder_of_every_row_names_the_setting_that_continues_it(form):
    def records(**given):
        model = {"m": {"model": NET, "classes": NAMES}}
        return run_unanalysed(model, data, "clean", out="run", allow_chance=True, **given).records

    data = FORMS[form](split=either("test", "train"))
    first = records(split="all")
    with pytest.raises(BrittleError, match=r"rows of another split.*--split all"):
        records()
    assert records(split="all").equals(first)


@pytest.mark.parametrize("form", ["sheet", "frame", "parquet"])
def test_labels_that_look_the_same_are_one_class(form):
    written = ["a b", "a\xa0b", "a  b", "caf\xe9", "cafe\u0301", "y\xa0z"] * 2
    source = opened(FORMS[form](**{"Label" if form == "frame" else "label": written}))
    assert source.classes == ("a b", "caf\xe9", "y\xa0z")
    assert [item.label for item in source.items[:6]] == [
        source.classes[n] for n in (0, 0, 0, 1, 1, 2)
    ]


def test_training_rows_alone_and_an_image_on_both_sides_are_refused():
    with pytest.raises(BrittleError, match=r"every row as training data.*--split all"):
        opened(sheet(is_valid=[False] * 12))
    with pytest.raises(BrittleError, match=r"'0\.png' on lines 2 and 13"):
        opened(sheet(image=[*FILES[:11], "0.png"], is_valid=HELD))


def test_a_split_that_lacks_a_class_keeps_the_order_of_all_classes():
    held = [name != "ant" for name in NAMED]
    in_order = lambda images: NET(images)[:, np.argsort(NAMES)]  # noqa: E731
    records = run_unanalysed({"m": in_order}, sheet(is_test=held), "clean", size=8).records
    assert (len(records), records.correct.all()) == (sum(held), True)


def test_each_splits_ids_are_found_in_its_own_folder():
    pictures("train", IMAGES[::-1])
    pictures("test", IMAGES)
    rows = [f"{row},{name},{part}" for part in ("train", "test") for row, name in enumerate(NAMED)]
    Path("labels.csv").write_text("\n".join(["id,breed,split", *rows]))
    assert holds("labels.csv", IMAGES, NAMED)
    assert holds("labels.csv", IMAGES[::-1].copy(), NAMED, split="train")


def test_folders_in_a_sheets_paths_or_inside_classes_are_splits():
    parts = either("val", "train")
    paths = [
        f"set/{name}/{part}/{row:02}.png"
        for row, (name, part) in enumerate(zip(NAMED, parts, strict=True))
    ]
    for path, image in zip(paths, IMAGES, strict=True):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    assert has_rows(sheet(image=paths), HELD)
    assert {item.place for item in opened("set").items} == set(np.array(paths)[HELD])
    assert has_rows(Path("labels.csv").rename("my_test.csv"), slice(None))


@pytest.mark.parametrize("other", ["test", "Validation", "dev", "seg_test"])
def test_train_and_test_are_not_classes(other):
    pictures("set/train/ant", IMAGES[:2])
    pictures(f"set/{other}/bee", IMAGES[:3])
    with pytest.raises(BrittleError, match=f"not like classes.*--split: .*{other}"):
        opened("set")
    synonym = "val" if other in ("Validation", "dev") else "test"
    assert holds("set", IMAGES[:3], ["bee"] * 3, split=synonym)
    assert set(opened("set", label_column="folder").classes) == {"train", other}


@pytest.mark.parametrize(
    "names",
    [("car", "train"), ("invalid", "valid"), ("bullet train", "cat", "dog", "fox", "test tube")],
)
def test_a_class_may_share_a_word_with_a_split(names):
    for name in names:
        pictures(f"set/{name}", IMAGES[:1])
    assert opened("set").classes == names


@pytest.mark.parametrize("name", ["dev", "eval", "evaluation", "testset", "data.val"])
def test_a_files_name_tells_its_split(name):
    parquet("set/train.parquet", IMAGES[:3], label=LABELS[:3])
    parquet(f"set/{name}.parquet", IMAGES, label=LABELS)
    assert holds("set", IMAGES, NAMED)


def test_a_splits_own_name_goes_before_its_synonyms():
    parquet("set/data/eval.parquet", IMAGES[:3], label=LABELS[:3])
    parquet("set/data/test.parquet", IMAGES, label=LABELS)
    assert holds("set", IMAGES, NAMED, split="test")


def test_a_dataset_whose_only_files_are_called_train_may_have_a_split_column():
    Path("set/data").mkdir(parents=True)
    Path(table(split=either("test", "train"))).rename("set/data/train-00000-of-00001.parquet")
    assert has_rows("set", HELD)
    assert has_rows("set", HELD, split="test")
    assert has_rows("set", ~HELD, split="train")


def test_a_dataset_dict_and_a_class_label_of_splits():
    whole = hugging_face(IMAGES, label=LABELS)
    parts = {
        "train": whole.select(np.flatnonzero(~HELD)),
        "test": whole.select(np.flatnonzero(HELD)),
    }
    assert has_rows(datasets.DatasetDict(parts), HELD)
    coded = whole.add_column("split", either(0, 1))
    coded = coded.cast_column("split", datasets.ClassLabel(names=["test", "train"]))
    coded.to_parquet("set.parquet")
    assert has_rows(coded, HELD)
    assert has_rows("set.parquet", HELD)
    flagged = whole.add_column("is_valid", HELD).with_format("torch")
    assert has_rows(flagged, HELD)


@pytest.mark.parametrize("labels", [LABELS.tolist(), [f"a {name}" for name in NAMED]])
def test_a_table_that_is_partitioned_into_folders_is_read_as_pyarrow_reads_it(labels):
    columns = {"image": list(map(png, IMAGES)), "label": labels, "split": either("test", "train")}
    pq.write_to_dataset(pa.table(columns), "set", ["label", "split"])
    theirs = pq.read_table("set", filters=[("split", "=", "test")]).to_pydict()
    rows = [columns["image"].index(image) for image in theirs["image"]]
    assert holds("set", IMAGES[rows], theirs["label"])


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["test-00000-of-00003", "test-00002-of-00003"], "only 2 of the 3 shards"),
        (["test/0000", "test/0001", "test/0003"], r"lacks test/0002\.parquet"),
    ],
)
def test_a_missing_shard_is_refused(names, message):
    for name in names:
        file = parquet(f"set/{name}.parquet", IMAGES, label=LABELS)
    with pytest.raises(BrittleError, match=f"{message}.*one file as --data"):
        opened("set")
    assert holds(file, IMAGES, NAMED)
