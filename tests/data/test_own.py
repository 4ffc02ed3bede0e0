"""A user's own images, in each form that is read."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import Lambda, small_cnn
from PIL import Image

import unfooled as uf

PIXELS = np.random.default_rng(0).integers(256, size=(6, 8, 8, 3), dtype=np.uint8)
EXPECTED = torch.tensor(PIXELS).permute(0, 3, 1, 2)
LABELS = ["café", "café", "cat", "cat", "sea lion", "sea lion"]
FILES = [f"{label}/{number}.png" for number, label in enumerate(LABELS)]
INDICES = [3, 3, 1, 1, 0, 0]


@pytest.fixture
def net():
    net = small_cnn()
    net.class_names = ("sea lion, Zalophus", "Cat", "dog", "café")
    return net


@pytest.fixture
def folder(tmp_path):
    for name, pixels in zip(FILES, PIXELS, strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / name)
    return tmp_path


def check(pictures, indices=INDICES):
    split = pictures.split()
    assert torch.equal(split.pixels, EXPECTED)
    assert split.labels.tolist() == indices


def test_a_folder_as_people_have_it(folder, net):
    (folder / "sea lion").rename(folder / "Sea_Lion")
    (folder / "Sea_Lion").rename(folder / "sea_Lion")
    (folder / "café").rename(folder / "cafe\u0301")  # as macOS spells it
    (folder / "cat/more").mkdir()
    (folder / "cat/3.png").rename(folder / "cat/more/3.PNG")
    for stray in ".DS_Store", "cat/._2.png", "cat/Thumbs.db", "notes.txt", ".ipynb_checkpoints/1.png", "__MACOSX/a.png":
        (folder / stray).parent.mkdir(exist_ok=True)
        (folder / stray).write_text("stray")
    check(pictures := uf.data.read(folder, net))
    assert pictures.names[3] == "cat/more/3.PNG"


def test_three_of_many_classes_are_never_numbered_from_zero(folder):
    with pytest.raises(uf.InputError, match=r"does not name its 1000 classes.*--classes"):
        uf.data.read(folder, small_cnn(1000))
    check(
        uf.data.read(folder, small_cnn(1000), classes={"Café": 7, "cat": 281, "sea lion": 150}),
        [7, 7, 281, 281, 150, 150],
    )
    with pytest.raises(uf.InputError, match="'sea lion' can't be found"):
        uf.data.read(folder, small_cnn(1000), classes={"café": 7, "cat": 281})


def test_names_that_fit_no_class_or_several_are_refused(folder, net):
    net.class_names = ("sea lion", "cats", "dog", "café")
    with pytest.raises(uf.InputError, match=r"no class 'cat'. Did you mean 'cats'"):
        uf.data.read(folder, net)
    check(uf.data.read(folder, net, classes={"cat": "cats"}))
    net.class_names = ("sea lion", "tabby, cat", "lynx, cat", "café")
    with pytest.raises(uf.InputError, match="class 1 or 2"):
        uf.data.read(folder, net)


def test_a_model_with_no_names_and_as_many_classes_gets_them_in_order(folder):
    check(pictures := uf.data.read(folder, small_cnn(3)), [0, 0, 1, 1, 2, 2])
    assert pictures.guessed
    check(uf.data.read(folder, small_cnn(3), classes=["sea lion", "cat", "café"]), [2, 2, 1, 1, 0, 0])


def test_numbers_are_names_where_the_models_names_are_numbers(folder):
    for old, new in ("café", "1"), ("cat", "10"), ("sea lion", "2"):
        (folder / old).rename(folder / new)
    check(uf.data.read(folder, small_cnn(11)), [1, 1, 10, 10, 2, 2])
    (net := small_cnn(3)).class_names = ("1", "2", "10")
    check(uf.data.read(folder, net), [0, 0, 2, 2, 1, 1])
    net.class_names = ("1", "3", "10")
    with pytest.raises(uf.InputError, match="no class '2'"):
        uf.data.read(folder, net)


def test_mixed_sizes_need_a_size_and_a_limit_is_spread_over_the_classes(folder, net):
    Image.new("L", (30, 20), 77).save(folder / "cat/2.png")
    with pytest.raises(uf.InputError, match=r"8 × 8 and 30 × 20.*--size"):
        uf.data.read(folder, net)
    split = uf.data.read(folder, net, size=8, limit=3).split()
    assert (split.labels.tolist(), split.pixels[1].unique().tolist()) == ([3, 1, 0], [77])


def test_a_model_that_checks_its_size_or_has_spare_outputs(folder, net):
    def strict(x, net):
        assert x.shape[2] == 224, "Input height doesn't match"

    with pytest.raises(uf.InputError, match=r"(?s)doesn't match.*--size"):
        uf.data.read(folder, Lambda(strict, net))
    (net := small_cnn(6)).class_names = ("sea lion", "cat", "dog", "café")
    check(uf.data.read(folder, net))


def test_what_is_wrong_with_a_folder_is_named(folder, net):
    (folder / "cat/9.HEIC").write_text("from a telephone")
    with pytest.raises(uf.InputError, match=r"9\.HEIC can't be read"):
        uf.data.read(folder, net, size=8).split()
    (folder / "cat/again").symlink_to(folder / "cat")
    with pytest.raises(uf.InputError, match="circle"):
        uf.data.read(folder, net)
    with pytest.raises(uf.InputError, match="in no class's folder"):
        uf.data.read(folder / "café", net)


def table(separator=",", header=("path", "label"), end="\n", rows=None):
    return "".join(separator.join(row) + end for row in [header, *(rows or zip(FILES, LABELS, strict=True))])


@pytest.mark.parametrize(
    "content",
    [
        table().encode(),
        table(";", end="\r\n").encode("utf-8-sig"),
        table("\t", end="\r\n").encode("utf-16"),
        table(";").encode("cp1252"),
        table().replace("é", "e\u0301").encode(),
        table(" | ", (" File Name", "CLASS ")).encode(),
        table(end="\r").encode(),
        table(end="\n\n,\n").encode(),
        table(header=("picture", "animal")).encode(),
        table().partition("\n")[2].encode(),
        ("sep=;\nMy photographs, 2026;\n\n" + table(";")).encode(),
        table().replace("/", "\\").replace(",cat", ',"CAT"').encode(),
        table(header=("", "label", "image"), rows=zip("012345", LABELS, FILES, strict=True)).encode(),
        table(rows=zip(FILES, [f"{index}.0" for index in INDICES], strict=True)).encode(),
        table().replace("cat/2", "path,label\ncat/2").encode(),
    ],
)
def test_a_csv_file_as_people_save_it(folder, net, content):
    (folder / "list.CSV").write_bytes(content)
    check(uf.data.read(folder / "list.CSV", net))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (table().replace("cat/3", "cat/33"), "line 5: there is no file 'cat/33.png'"),
        (table().replace("3.png,cat", "3.png,"), "line 5: cat/3.png has no label"),
        (table().replace("3.png,cat", "3.png,cat,dog"), "line 5 has more cells"),
        ("a,b,c\ncat/2.png,1,2\n", "needs a column of image paths"),
        ("path,label\n", "lists no images"),
        ("", "needs a column"),
    ],
)
def test_what_is_wrong_with_a_csv_file_is_named(folder, net, content, message):
    (folder / "list.csv").write_text(content, "utf-8")
    with pytest.raises(uf.InputError, match=message):
        uf.data.read(folder / "list.csv", net)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "arrays",
    [
        {"images": PIXELS, "labels": INDICES},
        {"x": EXPECTED.numpy(), "y": LABELS},
        {"x_train": PIXELS[:1], "y_train": [0], "x_test": PIXELS.astype(int), "y_test": np.eye(4)[INDICES]},
        {"val_images": np.asfortranarray(PIXELS), "val_labels": np.array(INDICES)[:, None]},
    ],
)
def test_npz(tmp_path, net, save, arrays):
    save(tmp_path / "data.npz", **arrays)
    check(uf.data.read(tmp_path / "data.npz", net))


def test_npz_keeps_floats_as_they_are_and_opens_no_pickle(tmp_path, net):
    np.savez(tmp_path / "data.npz", (x := torch.rand(6, 3, 8, 8)).numpy(), INDICES)
    assert torch.equal(uf.data.read(tmp_path / "data.npz", net).split().pixels, x)
    for arrays, message in [
        ({"x": PIXELS, "y": np.array([print] * 6)}, "pickle"),
        ({"x": PIXELS * 1.0, "y": INDICES}, "Divide them by 255"),
        ({"x": PIXELS, "y": INDICES[:2]}, "6 images but 2 labels"),
        ({"pictures": PIXELS}, "has pictures"),
    ]:
        np.savez(tmp_path / "data.npz", **arrays)
        with pytest.raises(uf.InputError, match=message):
            uf.data.read(tmp_path / "data.npz", net).split()


def shard(path, rows, labels):
    def encoded(pixels):
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
        return {"bytes": buffer.getvalue(), "path": None}

    features = {"img": {"_type": "Image"}, "label": {"names": ["cat", "café", "sea lion"], "_type": "ClassLabel"}}
    columns = pa.table({"img": list(map(encoded, PIXELS[rows])), "label": labels})
    pq.write_table(columns.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})}), path)


def test_parquet_as_hugging_face_stores_it(tmp_path, net):
    shard(tmp_path / "train-00000-of-00001.parquet", slice(2), [0, 1])
    shard(tmp_path / "validation-00000-of-00002.parquet", slice(4), [1, 1, 0, 0])
    shard(tmp_path / "validation-00001-of-00002.parquet", slice(4, 6), [2, 2])
    check(uf.data.read(tmp_path, net))
    check(uf.data.read(tmp_path, small_cnn(3)), [1, 1, 0, 0, 2, 2])
    shard(tmp_path / "test-00000-of-00001.parquet", slice(2), [-1, -1])
    check(uf.data.read(tmp_path, net))  # a test split with its labels held back
    with pytest.raises(uf.InputError, match="row 0 has no label"):
        uf.data.read(tmp_path / "test-00000-of-00001.parquet", net)
    (tmp_path / "cut.parquet").write_bytes((tmp_path / "train-00000-of-00001.parquet").read_bytes()[:-9])
    with pytest.raises(uf.InputError, match="cut off"):
        uf.data.read(tmp_path / "cut.parquet", net)


def test_parquet_that_links_to_its_images(folder, net):
    cells = pa.array([{"path": name} for name in FILES], pa.struct({"bytes": pa.binary(), "path": pa.string()}))
    pq.write_table(pa.table({"image": cells, "label": LABELS}), folder / "links.parquet")
    check(uf.data.read(folder / "links.parquet", net))


def test_splits_for_training(folder):
    data = uf.data.read_splits(folder)
    assert (data.classes, len(data.train), len(data.validation), len(data.test)) == (
        ("café", "cat", "sea lion"),
        5,
        1,
        0,
    )
    rows = zip(FILES, LABELS, ["Train", "val", "train", "test", "train", "test"], strict=True)
    (folder / "list.csv").write_text(table(header=("path", "label", "split"), rows=rows), "utf-8")
    data = uf.data.read_splits(folder / "list.csv")
    assert [split.labels.tolist() for split in (data.train, data.validation, data.test)] == [[0, 1, 2], [0], [1, 2]]


def test_a_named_set_is_matched_by_name_too(digits):
    model = Lambda(lambda x: x.flatten(1)[:, :10])
    model.class_names = tuple("9876543210")
    assert torch.equal(uf.data.relabelled(digits, model).test.labels, 9 - digits.test.labels)
    model.class_names = tuple("abcdefghij")
    with pytest.raises(uf.InputError, match="other classes"):
        uf.data.relabelled(digits, model)
    with pytest.raises(uf.InputError, match="has 784 classes"):
        uf.data.relabelled(digits, Lambda(lambda x: x.flatten(1)))
