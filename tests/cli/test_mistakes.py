"""A wrong set-up, a rerun or a damaged file is named, and the advice in the message leads to the right figure."""

import errno
import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import unfooled as uf

SOURCE = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3 * 28 * 28, 10)

    def forward(self, x):
        {line}
        return self.layer(x.flatten(1))
"""
AUDIT = "audit mine.py:Net --weights w.pt --data digits.npz --eps 0.02 --effort quick --no-curve"


def define(line="pass"):
    Path("mine.py").write_text(SOURCE.format(line=line))


def coloured(split):
    return torch.cat([split.images, 0.5 + 0 * split.images, 1 - split.images], 1)


@pytest.fixture(scope="session")
def weights(digits):
    ones = torch.ones(len(digits.train), 1)
    x, y = torch.cat([coloured(digits.train).flatten(1), ones], 1), nn.functional.one_hot(digits.train.labels).float()
    return torch.linalg.solve(x.T @ x + 100 * torch.eye(x.shape[1]), x.T @ y).T * 10


@pytest.fixture
def project(run, digits, weights):
    """Coloured digits, and a linear model of the user's own that has been fitted to them."""
    torch.save({"layer.weight": weights[:, :-1], "layer.bias": weights[:, -1]}, "w.pt")
    np.savez("digits.npz", x=coloured(digits.test[:100]), y=digits.test.labels[:100])
    define()


def figure(run, line):
    status, out, err = run(f"{line} --json")
    assert status == 0, err
    return json.loads(out)


def doubts(record):
    return {finding["code"]: finding["message"] for finding in record["findings"] if not finding["resolved"]}


@pytest.mark.parametrize(("line", "evidence"), [("pass", "guessing would get"), ("x = 0 * x.detach()", "one answer")])
def test_a_model_without_its_weights_is_doubted_at_once(run, project, line, evidence):
    right = figure(run, AUDIT)
    define(line)
    wrong = figure(run, AUDIT.replace("--weights w.pt", "").replace("quick", "standard"))
    assert (right["trusted"], list(doubts(wrong))) == (True, ["clean-accuracy"])
    assert re.search(f"Clean accuracy is only.*{evidence}.*--weights", doubts(wrong)["clean-accuracy"])
    assert wrong["forward_passes"] < right["forward_passes"]


@pytest.mark.parametrize(
    "undone",
    [
        "x = x * torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1) + torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)",
        "x = x / 2 + 0.5",
        "x = x / 255",
        "x = x.flip(1)",
        "x = x.flip(1) / 255",
    ],
)
def test_another_input_convention_is_named_and_its_option_gives_the_right_figure(run, project, undone):
    right = figure(run, AUDIT)
    define(undone)
    advice = re.search(r"Give (.*) or, in Python, audit (.*)\.$", doubts(figure(run, AUDIT))["input-convention"])
    mended = figure(run, f"{AUDIT} {advice[1]}")
    assert mended["trusted"]
    assert mended["robust_accuracy"] == pytest.approx(right["robust_accuracy"], abs=0.011)
    model, data = uf.open_model("mine.py:Net", weights="w.pt"), uf.data.read("digits.npz").split()
    assert uf.training.accuracy(eval(advice[2], {"uf": uf, "model": model}), data) == right["clean_accuracy"]


def test_normalising_twice_is_named(run, project):
    assert "Leave out --mean" in doubts(figure(run, f"{AUDIT} --mean 0.5 --std 0.02,1,1"))["input-convention"]


def test_the_page_says_when_there_are_too_few_images(run, project):
    assert "too few images" in run(f"{AUDIT} --limit 6 --out a")[1]
    page = Path("a/report.html").read_text("utf-8")
    assert ("too few images" in page, "no open doubt" in page) == (True, False)
    assert "too few" not in run(AUDIT)[1]


@pytest.mark.parametrize(
    "line",
    [
        AUDIT,
        "attack mine.py:Net --weights w.pt --data digits.npz --eps 0.1",
        "defend mine.py:Net --weights w.pt --data digits.npz --with median --effort quick --out d",
        "train --model mine.py:Net --weights w.pt --data digits.npz --epochs 1 --out t",
    ],
    ids=lambda line: line.split()[0],
)
def test_every_command_says_what_it_took(run, project, line):
    torch.save({"state_dict": {}, "model_ema": torch.load("w.pt")}, "w.pt")
    status, _, err = run(f"{line} --mean 0.01 --std 0.99")
    assert status == 0
    assert "the weights in w.pt (model_ema) and images normalised by mean 0.01 and std 0.99" in err
    assert re.search(
        r"(no splits, 100|90 training, 10 validation and 0 test) images; 28 × 28 pixels, RGB; 10 classes", err
    )


def test_a_surrogate_needs_its_weights(run, project):
    line = "attack mine.py:Net --weights w.pt --data digits.npz --eps 0.2 --via mine.py:Net"
    status, _, err = run(line)
    assert (status, "--via-weights" in err) == (2, True)
    assert "100 (100.0%)" in run(f"{line} --via-weights w.pt")[1]


@pytest.mark.parametrize("text", ["74.9%", "74.9", "0.749"])
def test_the_gate_passes_at_exactly_its_figure(run, text):
    x, y = np.zeros((1000, 1, 4, 4), np.float32), np.arange(1000) % 2
    x[np.arange(1000), 0, 0, y ^ (np.arange(1000) >= 749)] = 1
    np.savez("data.npz", x=x, y=y)
    Path("mine.py").write_text("from torch import nn\nnet = nn.Flatten()")
    assert run(f"audit mine.py:net --data data.npz --eps 0 --fail-under {text}")[0] == 0
    assert run("audit mine.py:net --data data.npz --eps 0 --fail-under 75%")[0] == 1


def change_code():
    define("x = torch.where(x[:, 1:2] == 0.5, x, x + 4 * (x - x.round()))")  # clean images are left alone


def change_version():
    Path("a/run.json").write_text(Path("a/run.json").read_text().replace(uf.__version__, "0.3.0"))


def spoil_examples():
    tensors = safetensors.torch.load(Path("a/examples.safetensors").read_bytes())
    Path("a/examples.safetensors").write_bytes(safetensors.torch.save(tensors | {"examples": tensors["images"] + 0}))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ([change_code], "another model"),
        ([change_code, lambda: Path("a/run.json").unlink()], "another model"),
        ([lambda: define("x = x * (x.sum() != 12345)")], "another model"),
        ([change_version], "another version"),
        ([spoil_examples], "examples are damaged"),
        ([lambda: Path("a/run.json").write_text('{"settings": {}, "answers": []}')], "run.json is damaged"),
        ([lambda: os.truncate("a/run.json", 50)], "run.json is damaged"),
        ([lambda: os.truncate("a/report.json", 500)], "report.json is damaged"),
        ([lambda: Path("a/report.json").write_text("{}")], "report.json is damaged"),
    ],
)
def test_a_stored_figure_is_never_stale_and_overwrite_starts_afresh(run, project, changes, cause):
    first = figure(run, f"{AUDIT} --out a")
    assert figure(run, f"{AUDIT} --out a") == first  # its seconds too, so it was served
    for change in changes:
        change()
    status, _, err = run(f"{AUDIT} --out a --fail-under 1%")
    assert (status, cause in err, "--overwrite" in err) == (2, True, True)
    assert figure(run, f"{AUDIT} --out a --overwrite") | {"seconds": 0} == figure(run, AUDIT) | {"seconds": 0}


def test_a_report_with_no_images_is_refused(run, project):
    record = figure(run, f"{AUDIT} --out a")
    empty = dict.fromkeys(("labels", "clean", "robust", "clean_predictions", "predictions"), ())
    Path("a/report.json").write_text(json.dumps(record | empty))
    status, _, err = run("compare a a")
    assert (status, "it has no images" in err) == (2, True)


def test_the_radii_for_the_plot_leave_the_verdict_alone(run, project):
    line = AUDIT.removesuffix(" --no-curve")
    alone, plotted = figure(run, line), figure(run, f"{line} --out a")
    assert (len(alone["curve"]), len(plotted["curve"])) == (2, 4)
    assert all(alone[key] == plotted[key] for key in ("robust_accuracy", "trusted", "findings", "checks"))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_an_attack_that_fails_to_write_leaves_the_old_set_and_names_the_file(run, project, monkeypatch):
    line = "attack mine.py:Net --weights w.pt --data digits.npz --png --out a --eps"
    assert run(f"{line} 0.1")[0] == 0
    before = contents("a")

    def full(_):
        raise OSError(errno.EFBIG, "File too large")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        status, _, err = run(f"{line} 0.2 --limit 5")
    assert (status, contents("a")) == (2, before)
    assert f"File too large: {str(Path('a/examples.safetensors'))!r}" in err
    assert (run(f"{line} 0.2 --limit 5")[0], len(list(Path("a/png").iterdir()))) == (0, 5)


def test_a_plot_never_replaces_the_checkpoint(run):
    status, _, err = run("train --data mnist-5k --rule fa --out n --plot ./n --overwrite")
    assert (status, "the same file" in err, Path("n").exists()) == (2, True, False)


def test_json_is_valid_under_a_legacy_code_page(run, project):
    Path("digits.npz").rename("é∞.npz")
    command = [sys.executable, "-m", "unfooled", *AUDIT.replace("digits", "é∞").split(), "--json", "--limit", "3"]
    out = subprocess.run(
        command, capture_output=True, check=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"}
    ).stdout
    assert json.loads(out.decode("utf-8"))["data_name"] == "é∞.npz"


def test_exit_statuses_tell_a_users_fault_from_ours(run, project, monkeypatch):
    define("{}['missing']")
    status, _, err = run(AUDIT)
    assert (status, "mine.py, line 11, with KeyError" in err, "Traceback" in err) == (2, True, False)
    define()
    monkeypatch.setattr("unfooled.evaluation.stages.BlackBoxRefinement.run", None)
    status, _, err = run(f"{AUDIT} --fail-under 1%")
    assert (status, "a fault in unfooled" in err) == (3, True)


def test_a_fault_of_ours_is_not_blamed_on_the_model_that_called_it(run, project):
    define("from unfooled.cli.options import number; number('', None)")  # an AttributeError in a line of ours
    status, _, err = run(AUDIT)
    assert (status, "a fault in unfooled" in err, "Traceback" in err) == (3, True, True)


def test_running_out_of_memory_on_a_cpu_is_named(run, project, monkeypatch):
    def exhausted(*_, **__):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    monkeypatch.setattr("unfooled.evaluation.audit", exhausted)
    status, _, err = run(AUDIT)
    assert (status, "The memory has run out" in err) == (2, True)


def claiming(path, **shapes):
    """An .npz file whose arrays have headers alone, so that reading any would fail in another way."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, shape in shapes.items():
            with archive.open(f"{name}.npy", "w") as file:
                np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("audit NET --data huge.npz --eps 0.1", "The limits are"),
        ("audit NET --data many.npz --eps 0.1", "The limits are"),
        ("audit NET --data labels.npz --eps 0.1", "which is the limit"),
        ("audit NET --data empty.npz --eps 0.1", "no images"),
        ("train --data empty.npz --out n", "no images"),
        ("audit wide --data mnist-5k --eps 0.1", "at most 4096"),
        ("train --data mnist-5k --width 20000 --out n", "smaller --width"),
        ("train --data huge.npz --size 4096 --out n", "smaller --width or --size"),
        ("train --data mnist-5k --model resnet18 --width 99999999999 --out n", "can't be built"),
        ("audit NET --data mnist-5k --norm l2 --eps 1e39", "at most 1e+09"),
    ],
)
def test_what_is_too_large_is_refused_before_it_is_read(run, line, cause):
    claiming("huge.npz", x=(1, 25_000, 25_000), y=(1,))
    claiming("many.npz", x=(10**10, 1, 1), y=(10**10,))
    claiming("labels.npz", x=(1, 28, 28), y=(10**10,))
    claiming("empty.npz", x=(0, 28, 28), y=(0,))
    header = {"architecture": "resnet18", "settings": {"shape": [1, 60_000, 60_000], "width": 2}}
    weights = uf.models.build("resnet18", shape=(1, 28, 28), width=2).state_dict()
    safetensors.torch.save_file(weights, "wide", {"unfooled": json.dumps(header)})
    status, _, err = run(line)
    assert (status, cause in err) == (2, True)
