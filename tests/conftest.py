import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import unfooled as uf

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
os.environ["OMP_WAIT_POLICY"] = "passive"  # or a child with several threads spins while other workers need the cores
torch.backends.cudnn.deterministic = True  # seeds can only repeat if the kernels do


def pytest_collection_modifyitems(items):
    """The studies take longest. If they came last, the other workers would wait for them."""
    items.sort(key=lambda item: item.path.parent.name != "studies")


def folder_from(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} is not set")
    return Path(os.environ[variable])


@pytest.fixture(scope="session")
def data_dir():
    return folder_from("UNFOOLED_DATA")


@pytest.fixture(scope="session")
def reference(data_dir):
    return folder_from("UNFOOLED_REFERENCE")


@pytest.fixture(scope="session")
def digits():
    return uf.data.load("mnist-5k")


@pytest.fixture(scope="session")
def checkpoint(digits, tmp_path_factory):
    """A small network, trained for a few seconds."""
    path = tmp_path_factory.mktemp("trained") / "net.safetensors"
    uf.train(uf.models.build("cnn", width=8), digits, epochs=4, learning_rate=5e-3, out=path)
    return path
