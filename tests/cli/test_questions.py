"""The audit with no radius, the new threats and goals, and the gate, on the command line."""

import html
import json
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import unfooled as uf

DIGITS = "--data mnist-5k --limit 40"


def commands_on(page):
    return [html.unescape(each) for each in re.findall(r"<code>unfooled (.*?)</code>", page.read_text("utf-8"))]


def test_each_page_leads_to_the_next_command_and_the_gate_holds(run, tmp_path, checkpoint):
    shutil.copy(checkpoint, "net.safetensors")
    assert "normal for a model" in " ".join(run(f"audit net.safetensors {DIGITS} --eps 0.3 --out a")[1].split())
    (whole_curve,) = commands_on(tmp_path / "a/report.html")
    status, out, _ = run(whole_curve)
    assert (status, "Median radius" in out, "JPEG" in out) == (0, True, True)
    assert len((tmp_path / "a-2/images.csv").read_text("utf-8").splitlines()) == 41
    train, gate = commands_on(tmp_path / "a-2/report.html")
    assert run(f"{train} --steps 2")[0] == 0
    (tmp_path / "a-2/examples.safetensors").unlink()  # only the record need be kept
    assert run(f"{gate} --effort quick")[0] == 0
    net = uf.load(checkpoint)
    with torch.no_grad():
        for weight in net.parameters():
            weight += 0.1 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    uf.save(net, "net.safetensors")
    status, _, err = run(f"{gate} --effort quick")
    assert (status, "points below the baseline's" in err) == (1, True)


def test_unions_masks_and_goals(run, tmp_path):
    Image.fromarray(np.tril(np.full((28, 28), 255, np.uint8))).save("mask.png")
    threat = "--norm linf --eps 0.1 --norm patch --eps 3 --mask mask.png"
    status, out, _ = run(f"audit NET {DIGITS} {threat} --target 8 --effort quick --json --out a")
    summary, report = json.loads(out), uf.Report.load("a")
    assert (status, [part["norm"] for part in summary["parts"]]) == (0, ["linf", "patch"])
    assert not (report.examples - report.images).triu(1).any()
    assert (report.predictions[(report.robust == 0) & (report.clean == 1)] == 8).all()
    page = (tmp_path / "a/report.html").read_text("utf-8")
    assert ("make the model answer 8" in page, "under a targeted attack</h1>" in page) == (True, True)
    assert run(f"train --data mnist-5k --width 2 --steps 2 {threat} --out net.safetensors")[0] == 0


@pytest.mark.parametrize("options", ["--eps 0.1", "--norm l0 --eps 5 --top-k 2", "--eps 0.1 --abstain 9 --png"])
def test_attack_prints_accuracies_and_json(run, digits, checkpoint, options):
    summary = json.loads(run(f"attack NET {DIGITS} --steps 5 --json --out o {options}")[1])
    scores, labels = uf.predict(uf.load(checkpoint), digits.test.images[:40]), digits.test.labels[:40]
    right = (scores.topk(summary["top_k"]).indices == labels[:, None]).any(1)
    assert summary["robust_accuracy"] < summary["clean_accuracy"] == int(right.sum()) / 40
    assert summary["robust_accuracy"] <= 1 - summary["success_rate"] + 1e-9
    text = run(f"attack NET {DIGITS} --steps 5 --out o {options}")[1]
    assert re.search(rf"Accuracy under attack +{summary['robust_accuracy']:.1%}", text)


@pytest.mark.parametrize("save", ["0 and 1", "palette", "colour JPEG", "one bit", "npy"])
def test_masks_as_people_save_them(save, tmp_path):
    mask = np.zeros((32, 24), np.uint8)
    mask[8:16, :16] = 1
    path, image = tmp_path / {"colour JPEG": "m.jpg", "npy": "m.npy"}.get(save, "m.png"), Image.fromarray(mask)
    if save == "palette":
        image.putpalette([0, 0, 0, 128, 0, 0])
    elif save in ("colour JPEG", "one bit"):
        image = Image.fromarray(255 * mask).convert("1" if save == "one bit" else "RGB")
    np.save(path, mask) if save == "npy" else image.save(path)
    assert uf.Linf(mask=uf.data.read_mask(path)).mask.tolist() == mask.astype(bool).tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--fail-under 0.5", "needs --eps"),
        ("--norm l2 --norm linf --eps 1", "give each norm its radius"),
        ("--norm patch --eps 4/255", "counts pixels"),
        ("--eps 0.1 --mask small.png", "The mask has the shape (2, 2)"),
        ("--eps 0.1 --mask blank.png", "only one shade"),
        ("--eps 0.1 --mask objects.npy", "objects.npy can't be read"),
        ("--eps 0.1 --abstain cat", "no class 'cat'"),
        ("--eps 0.1 --baseline nowhere", "no report.json"),
        ("--eps 0.2 --baseline old", "The baseline is for L∞ 0.1"),
        ("--eps 0.1 --baseline old --out old --overwrite", "the same"),
    ],
)
def test_mistakes_are_named(run, options, message):
    Image.fromarray(np.eye(2, dtype=np.uint8)).save("small.png")
    Image.new("L", (28, 28), 255).save("blank.png")
    np.save("objects.npy", np.array([{}]))
    if "old" in options:
        run("audit NET --data mnist-5k --limit 2 --eps 0.1 --effort quick --no-curve --out old")
    status, _, err = run(f"audit NET {DIGITS} {options}")
    assert (status, message in err) == (2, True), err
