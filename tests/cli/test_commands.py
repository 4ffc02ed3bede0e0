import json
import re
import subprocess
import sys

import pytest

import unfooled as uf
from unfooled.cli import main
from unfooled.data.pictures import png


@pytest.fixture
def run(capsys, checkpoint, tmp_path, monkeypatch):
    """Run a command line in an empty folder; NET stands for a trained checkpoint."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        with pytest.raises(SystemExit) as ended:
            main([str(checkpoint) if word == "NET" else word for word in line.split()])
        return ended.value.code or 0, *capsys.readouterr()

    return run


def test_help_does_not_import_pytorch():
    program = "import sys, atexit; atexit.register(lambda: print('torch' in sys.modules)); import unfooled.__main__"
    out = subprocess.run([sys.executable, "-c", program, "--help"], capture_output=True, text=True, check=True).stdout
    assert "audit" in out
    assert out.endswith("False\n")


def test_train_then_predict(run, digits, tmp_path):
    status, out, _ = run(
        "train --data mnist-5k --rule fa --width 8 --epochs 4 --learning-rate 0.003 --out n.safetensors"
    )
    assert (status, out.count("Epoch")) == (0, 4)
    assert uf.feedback.rule_of(net := uf.load("n.safetensors")) == "fa"
    (tmp_path / "a.png").write_bytes(png(digits.test.images[1]))
    (answer,) = json.loads(run("predict n.safetensors a.png --json")[1])
    assert answer["class"] == str(int(net(digits.test.images[1:2]).argmax()))
    assert run("predict n.safetensors a.png")[1].startswith(f"a.png\t{answer['class']}\t")


def test_audit_gate_and_compare(run, tmp_path):
    status, out, _ = run("audit NET --data mnist-5k --eps 8/255 --json --fail-under 30% --out a")
    report = uf.Report.load("a")
    assert (status, json.loads(out)["robust_accuracy"]) == (0, report.robust_accuracy)
    assert (len(report.robust), report.radius, len(report.curve)) == (1000, 8 / 255, 4)
    assert "accuracy under attack" in (tmp_path / "a/report.html").read_text("utf-8")
    status, out, err = run("audit NET --data mnist-5k --eps 0.3 --limit 50 --fail-under 0.3 --out b")
    assert (status, "Not robust" in out, "is under 30" in err) == (1, True, True)
    (pair,) = json.loads(run("compare a b --json --out c")[1])["differences"]
    assert (pair["images"], pair["p_value"] < 1e-6) == (50, True)
    assert "Shared" in run("compare a b")[1]


@pytest.mark.parametrize(
    "options", ["--eps 0.3 --steps 10", "--attack deepfool --norm l2 --target 3", "--eps 0.3 --via NET"]
)
def test_attack(run, tmp_path, options):
    status, out, _ = run(f"attack NET --data mnist-5k --limit 20 --png --out o {options}")
    record = json.loads((tmp_path / "o/attack.json").read_text())
    assert (status, len(list(tmp_path.glob("o/png/*.png"))), len(record["png_success"])) == (0, 20, 20)
    assert sum(record["success"]) >= 18
    assert "As PNG files" in out
    assert "As PNG files" in (tmp_path / "o/report.html").read_text("utf-8")


def test_demo(run, tmp_path):
    status, out, _ = run("demo --out d")
    assert (status, "Under the paper's attack" in out) == (0, True)
    assert uf.Report.load("d/feedback-alignment").robust_accuracy < 0.02
    seeming = re.search(r"looks ([\d.]+)% robust", (tmp_path / "d/report.html").read_text("utf-8"))
    assert float(seeming[1]) > 50


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("audit NET --data mnist-5k --eps 8", "8/255"),
        ("audit NET --data mnist-5k --eps 0,3", "such as 0.3"),
        ("audit NET --data mnist-5k --eps 1/0", "such as 0.3"),
        ("audit NET --data mnist-5k --eps 0.1 --norm l3", "linf, l2, l1"),
        ("audit NET --data mnist-5k --eps 0.1 --effort huge", "quick, standard, thorough"),
        ("audit NET --data mnist-5k --eps 0.1 --device abacus", "abacus"),
        ("audit NET --data mnist-5k --eps 0.1 --limit 0", "--limit"),
        ("audit NET --data mnist-5k --eps 0.1 --out .", "holds something else"),
        ("audit NET --data mnist-5k --eps 0.1 --out mine.txt", "is a file"),
        ("audit NET --data imagenet --eps 0.1", "mnist, fashion-mnist"),
        ("audit mine.txt --data mnist-5k --eps 0.1", "mine.txt is cut off"),
        ("attack NET --data mnist-5k", "needs a radius"),
        ("attack NET --data mnist-5k --attack fgsm --eps 0.1 --steps 3", "no --steps"),
        ("train --data mnist-5k --out mine.txt", "--overwrite"),
        ("train --data mnist-5k --out mine.txt/net", "mine.txt"),
        ("train --data mnist-5k --model vit --out n", "cnn"),
        ("predict NET mine.txt", "mine.txt"),
        ("predict absent mine.txt", "no checkpoint"),
        ("compare . .", "no report.json"),
        ("demo --out .", "holds something else"),
    ],
)
def test_a_mistake_gets_one_message(run, tmp_path, line, message):
    (tmp_path / "mine.txt").write_text("mine")
    status, _, err = run(line)
    assert (status, err.count("Error"), message in err) == (2, 1, True)
    assert (tmp_path / "mine.txt").read_text() == "mine"


def test_attention_from_all_three_commands(run, digits, tmp_path):
    options = "--model attention --glimpses 2 --rollouts 2 --rule sign --steps 60 --plot angles.png"
    assert run(f"train --data mnist-5k {options} --out n")[0] == 0
    (tmp_path / "a.png").write_bytes(png(digits.test.images[1]))
    assert run("predict n a.png --json --plot path.png") == run("predict n a.png --json")
    assert run("audit n --data mnist-5k --eps 0.3 --limit 8 --rollouts 1 --effort quick --no-curve --out o")[0] == 0
    assert [finding.code for finding in uf.Report.load("o").findings] == ["random"]
    assert "Where the network looks" in (tmp_path / "o/report.html").read_text("utf-8")
    assert all((tmp_path / name).read_bytes().startswith(b"\x89PNG") for name in ("angles.png", "path.png"))
