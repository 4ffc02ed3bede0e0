"""Splits and classes in the layouts that people have. Each image's pixels say which split and class it is from."""

import io
import itertools
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import Lambda
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from PIL import Image

import unfooled as uf

TRAIN, TEST = 100, 200


def pixels(split, label):
    return np.full((4, 4, 3), (split, label, 255), np.uint8)


def encoded(split, label):
    Image.fromarray(pixels(split, label)).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def put(path, split, label):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encoded(split, label))
    return path


def model(names, count=None):
    net = Lambda(lambda x: x.flatten(1)[:, : count or len(names)])
    net.class_names = names and tuple(names)
    return net


def taken(path, names=("cat", "dog"), **options):
    """The splits that the images which are read come from. Each must have its own label."""
    split = uf.data.read(path, model(names) if isinstance(names, list | tuple) else names, **options).split()
    assert split.labels.tolist() == split.pixels[:, 1, 0, 0].tolist()
    return split.pixels[:, 0, 0, 0].tolist()


def parquet(path, rows, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"image": [{"bytes": encoded(*row), "path": None} for row in rows], **columns}), path)


def write(root, form, splits, classes):
    """`splits` gives each name's mark. Return the path to read."""
    rows = [(name, mark, label, own) for name, mark in splits.items() for label, own in enumerate(classes)]
    if form == "npz":
        for_split = {name: np.stack([pixels(mark, n) for n in range(len(classes))]) for name, mark in splits.items()}
        arrays = {f"x_{name}": x for name, x in for_split.items()} | {f"y_{name}": classes for name in splits}
        np.savez(root / "data.npz", **arrays)
        return root / "data.npz"
    if form == "parquet column":
        parquet(root / "all.parquet", [row[1:3] for row in rows], label=[r[3] for r in rows], set=[r[0] for r in rows])
        return root / "all.parquet"
    if form in ("parquet files", "parquet folders"):
        for name, mark in splits.items():
            file = f"data/{name}-00000-of-00001.parquet" if form == "parquet files" else f"{name}/0000.parquet"
            parquet(root / file, [(mark, n) for n in range(len(classes))], label=classes)
        return root
    place = {
        "folders": "{name}/{own}/1.png",
        "folders twice": "{name}/{name}/{own}/1.png",
        "wrapped": "archive/{name}/{own}/1.png",
        "classes first": "{own}/{name}/1.png",
        "csv column": "images/{mark}-{label}-{number}.png",
        "csv paths": "{name}/{label}.png",
    }[form]
    lines = []
    for number, (name, mark, label, own) in enumerate(rows):
        file = place.format(name=name, own=own, mark=mark, label=label, number=number)
        put(root / file, mark, label)
        lines.append(f"{file},{own}" + f",{name}" * (form == "csv column"))
    if form.startswith("csv"):
        header = "filepaths,labels" + ",data set" * (form == "csv column")
        (root / "list.csv").write_text("\n".join([header, *lines]), "utf-8")
        return root / "list.csv"
    return root


FORMS = ["folders", "folders twice", "wrapped", "classes first", "csv column", "csv paths", "npz"]
FORMS += ["parquet column", "parquet files", "parquet folders"]
PAIRS = [
    ("train", "test"),
    ("seg_train", "seg_test"),
    ("training_set", "test_set"),
    ("train", "eval"),
    ("Train", "Val"),
]
CLASSES = ["A", "a", "A-", "01", "1", "1.0", "cardigan", "Cardigan", "train", "test tube", "sea lion", "sea_lion", "é"]


@pytest.mark.parametrize(("form", "names"), list(itertools.product(FORMS, PAIRS)), ids=str)
def test_the_test_split_is_found_in_every_form(tmp_path, form, names):
    if form == "npz" and "_" in names[0]:
        names = "train", "test"
    path = write(tmp_path, form, dict(zip(names, (TRAIN, TEST), strict=True)), ["cat", "dog"])
    assert taken(path) == [TEST, TEST]
    assert taken(path, split="train") == [TRAIN, TRAIN]
    data = uf.data.read_splits(path)
    assert data.train.pixels[:, 0].unique().tolist() == [TRAIN]


@settings(max_examples=250)
@given(
    st.sampled_from(FORMS),
    st.lists(
        st.sampled_from(["train", "Training", "seg_train", "trainset", "train2017", "trainval", "fit"]), max_size=1
    ),
    st.lists(
        st.sampled_from(["test", "TestSet", "seg_test", "eval", "val", "dev", "holdout", "test2"]),
        min_size=1,
        max_size=2,
    ),
    st.lists(st.sampled_from(CLASSES), min_size=2, max_size=4, unique=True),
)
def test_no_layout_gives_a_wrong_label_or_a_training_image(form, training, testing, classes):
    assume(training != ["fit"] or testing != ["holdout"] * len(testing))  # then nothing says that there are splits
    splits = dict.fromkeys(training, TRAIN) | dict.fromkeys(testing, TEST)
    with tempfile.TemporaryDirectory() as folder:
        path = write(Path(folder), form, splits, classes)
        try:
            marks = taken(path, classes)
        except uf.InputError as error:
            marks = [TEST] if "--" in str(error) or "needs arrays" in str(error) else str(error)
    assert set(marks) == {TEST}


def test_other_folders_beside_the_splits_are_no_classes(tmp_path):
    write(tmp_path, "folders", {"train": TRAIN, "test": TEST}, ["cat", "dog"])
    put(tmp_path / "predictions/1.png", TRAIN, 0)
    pictures = uf.data.read(tmp_path, net := model(("cat", "dog")))
    uf.audit(net, pictures, threat=uf.Linf(0), out=tmp_path / "audit")
    assert (taken(tmp_path), pictures.split_name) == ([TEST, TEST], "test")
    uf.audit(net, pictures, threat=uf.Linf(0), out=tmp_path / "test/audit")
    assert uf.data.classes_in(tmp_path / "test") == ("cat", "dog")


def test_parquet_files_named_after_their_split(tmp_path):
    for name, mark in ("x_train", TRAIN), ("x_test", TEST):
        parquet(tmp_path / f"{name}.parquet", [(mark, 0), (mark, 1)], label=[0, 1])
    assert taken(tmp_path) == [TEST, TEST]


@pytest.mark.parametrize(("heading", "values"), [("set", "train test"), ("is_train", "1 0"), ("part", "Training TEST")])
def test_a_csv_files_split_column_under_other_headings(tmp_path, heading, values):
    files = put(tmp_path / "a.png", TRAIN, 0), put(tmp_path / "b.png", TEST, 1)
    rows = (
        f"{file.name},{label},{value}" for file, label, value in zip(files, ("cat", "dog"), values.split(), strict=True)
    )
    (tmp_path / "list.csv").write_text("\n".join([f"path,label,{heading}", *rows]))
    assert taken(tmp_path / "list.csv") == [TEST]
    assert taken(tmp_path / "list.csv", split="none") == [TRAIN, TEST]


def test_an_unlabelled_test_split_is_named_and_the_training_images_need_asking_for(tmp_path):
    write(tmp_path / "folder", "folders", {"train": TRAIN}, ["cat", "dog"])
    put(tmp_path / "folder/test/1.png", TEST, 0)
    x = np.stack([pixels(TRAIN, 0), pixels(TRAIN, 1)])
    np.savez(tmp_path / "data.npz", x_train=x, y_train=[0, 1], x_test=x)
    for name, cause in ("folder", "1.png is in no class's folder"), ("data.npz", "x_test, but no labels"):
        with pytest.raises(uf.InputError, match=f"test split can't be used.*{cause}.*--split train"):
            taken(tmp_path / name)
        assert taken(tmp_path / name, split="train") == [TRAIN, TRAIN]
        assert len(uf.data.read_splits(tmp_path / name).test) == 0


def test_a_training_split_alone_needs_asking_for_whatever_its_classes(tmp_path):
    write(tmp_path, "folders", {"train": TRAIN}, ["car", "train"])
    with pytest.raises(uf.InputError, match=r"no test or validation split.*--split train"):
        taken(tmp_path, ("car", "train"))
    assert taken(tmp_path, ("car", "train"), split="train") == [TRAIN, TRAIN]


def test_folders_that_could_be_splits_or_classes_need_a_choice(tmp_path):
    write(tmp_path / "a", "folders", {"train": TRAIN, "holdout": TEST}, ["cat", "dog"])
    put(tmp_path / "b/train/1.png", TEST, 0), put(tmp_path / "b/test tube/1.png", TEST, 1)
    for name in "ab":
        with pytest.raises(uf.InputError, match=r"splits or classes.*--split.*--split none"):
            taken(tmp_path / name)
    assert taken(tmp_path / "a", split="holdout") == [TEST, TEST]
    assert taken(tmp_path / "b", ("train", "test tube"), split="none") == [TEST, TEST]


@pytest.mark.parametrize("classes", [["A", "a"], ["A", "A-"], ["01", "1", "1.0"], ["Cardigan", "cardigan"]], ids=str)
@pytest.mark.parametrize("form", ["folders", "csv column", "parquet column", "npz"])
def test_classes_that_are_spelled_alike_stay_apart(tmp_path, form, classes):
    path = write(tmp_path, form, {"train": TRAIN, "test": TEST}, classes)
    assert len(taken(path, classes)) == len(classes)
    assert len(taken(path, model(None, 9), classes={name: n for n, name in enumerate(classes)})) == len(classes)
    assert sorted(uf.data.classes_in(path)) == sorted(classes)


def test_two_spellings_share_a_class_only_on_request(tmp_path):
    put(tmp_path / "Cat/1.png", TEST, 0), put(tmp_path / "cat/2.png", TEST, 0)
    with pytest.raises(uf.InputError, match=r"'Cat' and 'cat' would both be.*--classes"):
        taken(tmp_path)
    assert taken(tmp_path, classes={"Cat": "cat"}) == [TEST, TEST]


def test_what_has_no_labels_is_refused(tmp_path):
    parquet(tmp_path / "nan.parquet", [(TEST, 0), (TEST, 1)], label=[0, float("nan")])
    put(tmp_path / "in/cat/1.png", TEST, 0)
    (tmp_path / "in/dog").symlink_to(tmp_path / "gone")
    (tmp_path / "splits.csv").write_text("path,split\nin/cat/1.png,train\nin/cat/1.png,test\n")
    (tmp_path / "bare.csv").write_text("in/cat/1.png,train\nin/cat/1.png,test\n")
    (tmp_path / "nan.csv").write_text("path,label\nin/cat/1.png,cat\nin/cat/1.png,NaN\n")
    causes = {"nan.parquet": "row 1 has no label", "in": "dog is a link that leads nowhere", "nan.csv": "has no label"}
    for name, cause in (causes | {"splits.csv": "one of labels", "bare.csv": "splits and not classes"}).items():
        with pytest.raises(uf.InputError, match=cause):
            uf.data.read(tmp_path / name)


def test_tables_that_were_refused_are_read(tmp_path):
    files = [put(tmp_path / f"my photos/{n} a.png", TEST, n).relative_to(tmp_path).as_posix() for n in range(2)]
    pq.write_table(pa.table({"image_path": files, "label": ["cat", "dog"]}), tmp_path / "paths.parquet")
    parquet(tmp_path / "fine.parquet", [(TEST, 0), (TEST, 1)], coarse_label=[1, 1], fine_label=[0, 1])
    (tmp_path / "list.txt").write_text(f"{files[0]} 0\r\n{files[1]}  1\r\n")
    for name in "paths.parquet", "fine.parquet", "list.txt":
        assert taken(tmp_path / name) == [TEST, TEST]


@pytest.mark.parametrize(("header", "cause"), [("category,class", "could each be"), ("family,animal", "one of labels")])
def test_a_label_column_in_doubt_is_named_by_the_user(tmp_path, header, cause):
    put(tmp_path / "a.png", TEST, 0), put(tmp_path / "b.png", TEST, 1)
    (tmp_path / "list.csv").write_text(f"path,{header}\na.png,dog,cat\nb.png,dog,dog\n")
    with pytest.raises(uf.InputError, match=f"{cause}.*--label-column"):
        taken(tmp_path / "list.csv")
    assert taken(tmp_path / "list.csv", label_column=header.split(",")[1]) == [TEST, TEST]


@pytest.mark.parametrize(
    "content", [{"0": "dog", "1": "cat"}, {"id2label": {"1": "cat", "0": "dog"}, "size": [2]}, {"dog": 0, "cat": 1}]
)
def test_an_id2label_file_or_configuration_names_the_classes(tmp_path, content):
    path = write(tmp_path / "data", "folders", {"test": TEST}, ["dog", "cat"])
    (tmp_path / "classes.json").write_text(json.dumps(content))
    assert taken(path, model(None, 2), classes=uf.data.read_classes(tmp_path / "classes.json")) == [TEST, TEST]
    (hugging := model(None, 2)).config = SimpleNamespace(id2label={0: "dog", 1: "cat"})
    assert taken(path, hugging) == taken(path, torch.nn.Sequential(hugging)) == [TEST, TEST]


def test_what_hugging_faces_datasets_writes_is_read(tmp_path):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=["dog", "cat"])})
    for name, mark in ("train", TRAIN), ("test", TEST):
        columns = {"image": [Image.fromarray(pixels(mark, n)) for n in (0, 1)], "label": [1, 0]}
        datasets.Dataset.from_dict(columns, features).to_parquet(tmp_path / f"data/{name}-00000-of-00001.parquet")
    assert taken(tmp_path) == [TEST, TEST]


def test_a_mistyped_split_drops_no_image_and_utf_8_is_never_taken_for_another_encoding(tmp_path):
    put(tmp_path / "a.png", TEST, 0), put(tmp_path / "b.png", TEST, 1)
    (path := tmp_path / "list.csv").write_text("path,label,split\na.png,寄底墩盗,test\nb.png,cat,tset\n", "utf-8")
    with pytest.raises(uf.InputError, match=r"line 3.*'tset'.*--split"):
        taken(path, ("寄底墩盗", "cat"))
    assert taken(path, ("寄底墩盗", "cat"), split="none") == [TEST, TEST]
