"""CIFAR-10, from its binary version or from the pickles that torchvision keeps."""

import hashlib
import pickle
import tarfile
import warnings
from pathlib import Path

import numpy as np
import torch

from unfooled.data.download import damaged, download, verified
from unfooled.data.splits import Split
from unfooled.runtime.files import write_atomically

URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
SHA256 = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
BINARY, PICKLED = "cifar-10-batches-bin", "cifar-10-batches-py"
BATCHES = {  # MD5 of the binary file, and of the pickle
    "data_batch_1": ("5dd7e06a14cb22eb9f671a540d1b7c25", "c99cafc152244af753f735de768cd75f"),
    "data_batch_2": ("5ea93a67294ea407fff1d09f752e9692", "d4bba439e000b95fd0a9bffe97cbabec"),
    "data_batch_3": ("942cd6a4bcdd0dd3c604fbe906cb4421", "54ebc095f3ab1f0389bbae665268c751"),
    "data_batch_4": ("ae636b3ba5c66a11e91e8cb52e771fcb", "634d18415352ddfa80567beed471001a"),
    "data_batch_5": ("53f37980c15c3d472c316c40844f3f0d", "482c414d41f54cd18b22e5b47cb7c3cb"),
    "test_batch": ("803d5f7f4d78ea53de84dbe85f74fb6d", "40351d587109b95175f43aff81a1287e"),
}


def read(root: Path) -> tuple[Split, Split]:
    """The training and test splits."""
    *train, test = (_batch(root, name) for name in BATCHES)
    return Split(torch.cat([b.pixels[:] for b in train]), torch.cat([b.labels for b in train])), test


def _batch(root: Path, name: str) -> Split:
    binary_md5, pickle_md5 = BATCHES[name]
    places = [root / BINARY / f"{name}.bin", root / f"{name}.bin", root / PICKLED / name, root / name]
    path = next(filter(Path.is_file, places), places[0])
    if not path.is_file():
        _unpack(root)
    if path.suffix == ".bin":
        records = np.frombuffer(verified(path.read_bytes(), binary_md5, path), np.uint8).reshape(-1, 3073)
        pixels, labels = records[:, 1:], records[:, 0]
    else:
        # A pickle can run code, so only the very bytes that matched the official checksum are opened.
        with warnings.catch_warnings(action="ignore"):  # NumPy warns of the files' old way to spell a dtype
            batch = pickle.loads(verified(path.read_bytes(), pickle_md5, path), encoding="latin1")
        pixels, labels = batch["data"], batch["labels"]
    return Split(torch.tensor(pixels).reshape(-1, 3, 32, 32), torch.tensor(labels).long())


def _unpack(root: Path) -> None:
    path = root / "cifar-10-binary.tar.gz"
    if not path.is_file():
        download(URL, f"sha256:{SHA256}", path)
    elif hashlib.sha256(path.read_bytes()).hexdigest() != SHA256:
        raise damaged(path)
    wanted = {f"{BINARY}/{name}.bin" for name in BATCHES}
    with tarfile.open(path) as archive:
        for member in archive:
            if member.name in wanted and (file := archive.extractfile(member)):
                write_atomically(root / member.name, file.read())
