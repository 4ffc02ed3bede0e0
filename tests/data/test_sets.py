import dataclasses
import gzip
import hashlib
import io
import pickle
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import unfooled as uf
from unfooled.data import cifar
from unfooled.data.digits import FILES, MNIST


def md5(content):
    return hashlib.md5(content).hexdigest()


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A folder, and the loopback address that serves it."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (folder := tmp_path / "served").mkdir()
    with HTTPServer(("127.0.0.1", 0), partial(Quiet, directory=folder)) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        yield folder, f"http://127.0.0.1:{http.server_port}/"
        http.shutdown()


@pytest.fixture
def tiny_mnist(server):
    folder, url = server
    contents = [bytes(16) + bytes([7]) * 784 * 2, bytes(8) + bytes([3, 4])] * 2
    for name, content in zip(FILES, contents, strict=True):
        (folder / f"{name}.gz").write_bytes(gzip.compress(content))
    packed = tuple(md5((folder / f"{name}.gz").read_bytes()) for name in FILES)
    return dataclasses.replace(MNIST, url=url, checksums=list(zip(packed, map(md5, contents), strict=True)))


def test_digits_download_once(tiny_mnist, server, tmp_path):
    train, _ = tiny_mnist.read(tmp_path / "data")
    assert (train.labels.tolist(), train.pixels.shape, train.pixels.unique().tolist()) == ([3, 4], (2, 1, 28, 28), [7])
    for file in server[0].iterdir():
        file.unlink()
    assert len(tiny_mnist.read(tmp_path / "data")[1]) == 2
    with pytest.raises(uf.InputError, match="Could not download train-images"):
        tiny_mnist.read(tmp_path / "elsewhere")


def test_a_cut_off_download_is_not_kept(tiny_mnist, server, tmp_path):
    served = server[0] / f"{FILES[0]}.gz"
    served.write_bytes(served.read_bytes()[:-5])
    with pytest.raises(uf.InputError, match=r"train-images.*checksum"):
        tiny_mnist.read(tmp_path / "data")
    assert not [path for path in (tmp_path / "data").rglob("*") if path.is_file()]
    with pytest.raises(uf.InputError, match=r"train-images.*cut off"):
        tiny_mnist.read(server[0])


def test_cifar_downloads_and_takes_only_its_batches(server, tmp_path, monkeypatch):
    record = bytes([5]) + bytes(range(256)) * 12
    with tarfile.open(archive := server[0] / "c.tar.gz", "w:gz") as tar:
        for name in [*(f"{cifar.BINARY}/{batch}.bin" for batch in cifar.BATCHES), "../escape"]:
            member = tarfile.TarInfo(name)
            member.size = len(record)
            tar.addfile(member, io.BytesIO(record))
    monkeypatch.setattr(cifar, "URL", server[1] + archive.name)
    monkeypatch.setattr(cifar, "SHA256", hashlib.sha256(archive.read_bytes()).hexdigest())
    monkeypatch.setattr(cifar, "BATCHES", dict.fromkeys(cifar.BATCHES, (md5(record), "")))
    train, test = cifar.read(tmp_path / "data")
    assert (len(train), test.labels.tolist(), int(test.pixels[0, 0, 1, 2])) == (5, [5], 34)
    assert not (tmp_path / "escape").exists()


def test_a_pickle_is_opened_only_if_its_checksum_matches(tmp_path, monkeypatch):
    content = pickle.dumps({"data": np.ones((2, 3072), np.uint8), "labels": [1, 2]})
    (tmp_path / cifar.PICKLED).mkdir()
    for name in cifar.BATCHES:
        (tmp_path / cifar.PICKLED / name).write_bytes(content)
    with monkeypatch.context() as patch:
        patch.setattr(pickle, "loads", lambda *_, **__: pytest.fail("opened"))
        with pytest.raises(uf.InputError, match="data_batch_1 does not match"):
            uf.data.load("cifar10", tmp_path)
    monkeypatch.setattr(cifar, "BATCHES", dict.fromkeys(cifar.BATCHES, ("", md5(content))))
    assert cifar.read(tmp_path)[1].labels.tolist() == [1, 2]


def test_embedded_digits_are_stratified_and_disjoint(digits):
    splits = digits.train, digits.validation, digits.test
    assert [split.labels.bincount().tolist() for split in splits] == [[350] * 10, [50] * 10, [100] * 10]
    assert len(torch.cat([split.pixels for split in splits]).unique(dim=0)) == 5000


@pytest.mark.parametrize(
    ("name", "train", "first"), [("mnist", 55_000, [7, 2, 1, 0]), ("cifar10", 45_000, [3, 8, 8, 0])]
)
def test_official_splits(data_dir, name, train, first):
    data = uf.data.load(name, data_dir)
    assert (len(data.train), len(data.validation), len(data.test)) == (train, 5000, 10_000)
    assert data.test.labels[:4].tolist() == first


def test_augmentation_gives_every_shift_and_mirror_and_nothing_else():
    torch.manual_seed(0)
    image = torch.arange(1, 41, dtype=torch.uint8).view(1, 2, 4, 5)
    windows = [F.pad(image, [1] * 4)[..., a : a + 4, b : b + 5] for a in range(3) for b in range(3)]
    expected = torch.cat([*windows, *(window.flip(3) for window in windows)]).unique(dim=0)
    assert torch.equal(uf.data.Augmentation(1, flip=True)(image.expand(500, -1, -1, -1)).unique(dim=0), expected)
