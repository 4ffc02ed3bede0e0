import json
import re
import subprocess
import sys

import pytest
from PIL import Image

import unfooled as uf
from unfooled.data.pictures import png

PER_IMAGE = "success", "distance", "predictions", "png_success"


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
    assert set(record) > {"format_version", "attack", "norm", "radius", *PER_IMAGE}
    assert (record["format_version"], record["norm"]) == (1, "l2" if "l2" in options else "linf")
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
        ("audit NET --eps 0.1", "Missing option '--data'"),
        ("audit --data mnist-5k --eps 0.1", "Missing argument"),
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
        ("train --data mnist-5k --objective trades --out n", "needs a radius"),
        ("train --data mnist-5k --eps 0.1 --objective n-fgsm --attack-steps 3 --out n", "no --attack-steps"),
        ("defend NET --data mnist-5k --out mine.txt", "--overwrite"),
        ("defend NET --data mnist-5k --with magic --out n", "kernel-vote, smoothing, median"),
        ("defend NET --data mnist-5k --set layers=top --out n", "features.0"),
        ("audit NET --data mine.txt --eps 0.1", "needs a column"),
        ("audit NET --data mnist-5k --eps 0.1 --mean 0.5", "own weights and normalisation"),
        ("reproduce physics --out n", "bio, kernel-vote, combined"),
        ("reproduce bio --scale smoke --out .", "holds something else"),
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


@pytest.fixture
def photographs(digits, tmp_path):
    """Three of the digits, in folders with names, at several sizes."""
    for name, label in ("zero", 0), ("one", 1), ("seven", 7):
        (tmp_path / "own" / name).mkdir(parents=True)
        for number, image in enumerate(digits.train.pixels[digits.train.labels == label][:60]):
            side = 28 + number % 3 * 7
            Image.fromarray(image[0].numpy()).resize((side, side)).save(tmp_path / "own" / name / f"{number}.JPG")


def test_train_audit_attack_and_predict_on_a_folder(run, photographs):
    status, out, _ = run("train --data own --size 16 --eps 0.1 --objective trades --attack-steps 2 --epochs 20 --out n")
    assert (status, "under PGD" in out, uf.load("n").class_names) == (0, True, ("one", "seven", "zero"))
    assert run("audit n --data own --eps 0.1 --limit 30 --out a")[0] == 0
    report = uf.Report.load("a")
    assert (report.labels.bincount().tolist(), report.image_names[0]) == ([10, 10, 10], "one/0.JPG")
    assert report.robust_accuracy > 0.6
    assert "Succeeded on" in run("attack n --data own --eps 0.5 --target Seven --limit 6 --out b")[1]
    assert run("predict n own/zero/1.JPG")[1].split("\t")[1] == "zero"


def test_a_users_own_model_in_every_command(run, photographs, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    layers = "nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(196, 3)"
    (tmp_path / "mine.py").write_text(f"from torch import nn\ndef net():\n    return nn.Sequential({layers})")
    assert "--size" in run("audit mine.py:net --data own --eps 0.1")[2]
    assert "in order: one = 0, seven = 1" in run("audit mine.py:net --data own --size 16 --eps 0.1 --limit 4")[2]
    assert run("train --model mine.py:net --mean 0.1 --std (0.3,0.3,0.3) --data own --size 16 --out w")[0] == 0
    assert json.loads(run("audit mine.py:net --weights w --data own --eps 0.01 --json")[1])["clean_accuracy"] > 0.9
    assert run("defend mine.py:net --weights w --data own --with median --out d")[0] == 0
    assert run("predict mine.py:net own/zero/1.JPG --weights d")[1].split("\t")[1] == "zero"


def test_defend_says_when_there_is_no_gain(run, digits, tmp_path):
    options = "--eps 0.3 --validation 4 --limit 6 --effort quick --set steps=1 --set layers=features.0,features.2"
    status, out, _ = run(f"defend NET --data mnist-5k {options} --out v")
    assert (status, "No gain" in out, "defended" in out) == (0, True, True)
    assert all(column in out for column in uf.reporting.wording.TRIAL_COLUMNS)
    assert uf.load("v").transformation.layers == ("features.0", "features.2")
    (tmp_path / "a.png").write_bytes(png(digits.test.images[1]))
    assert run("predict v a.png --plot vote.png")[1].startswith("a.png\t1\t")
    assert (tmp_path / "vote.png").read_bytes().startswith(b"\x89PNG")


def test_defend_with_smoothing_gives_a_model_that_can_be_certified(run):
    options = "--norm l2 --eps 0.1 --validation 8 --limit 6 --effort quick --set sigma=0.1 --set draws=16"
    assert run(f"defend NET --data mnist-5k --with smoothing {options} --out s")[0] == 0
    status, out, _ = run("certify s --data mnist-5k --eps 0.1 --limit 6 --draws 200 --json")
    assert (status, uf.load("s").sigma, json.loads(out)["certified_accuracy"] >= 0.5) == (0, 0.1, True)


def test_ctrl_c_leaves_a_page(run, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("unfooled.evaluation.stages.BlackBoxRefinement.run", interrupt)
    status, out, _ = run("audit NET --data mnist-5k --eps 0.05 --limit 50 --out a")
    assert (status, "interrupted" in out) == (130, True)
    assert "In doubt" in (tmp_path / "a/report.html").read_text("utf-8")


def test_evaluate_writes_a_papers_table(run, tmp_path):
    line = "evaluate NET --data mnist-5k --eps 0.06 --limit 30 --seeds 2 --attacks fgsm,PGD-20 --via NET --out table"
    status, out, _ = run(f"{line} --json")
    rows = {row["name"]: row for row in json.loads(out)["rows"]}
    assert (status, list(rows)) == (0, ["Clean", "FGSM", "PGD-20", "Transfer", "Audit", "Worst case"])
    assert rows["Clean"]["accuracy"] > rows["FGSM"]["accuracy"] >= rows["Worst case"]["accuracy"]
    assert r"L$_\infty$ 0.06" in (tmp_path / "table/evaluation.tex").read_text("utf-8")
    assert "Worst case" in run(line)[1]


def test_giving_up_is_an_option_of_the_attacks_that_have_it(run, tmp_path):
    assert run("attack NET --data mnist-5k --eps 0.02 --limit 9 --give-up --out a")[0] == 0
    assert "give_up=True" in json.loads((tmp_path / "a/attack.json").read_text("utf-8"))["attack"]
    assert "has no --give-up" in run("attack NET --data mnist-5k --eps 0.02 --attack fgsm --give-up")[2]


def test_train_with_noise_then_certify(run, tmp_path):
    assert run("train --data mnist-5k --width 8 --epochs 3 --learning-rate 0.005 --sigma 0.75 --out n")[0] == 0
    line = "--data mnist-5k --eps 0.75 --limit 40 --draws 500"
    status, out, _ = run(f"certify n {line} --json --out rows.csv")
    noisy, plain = json.loads(out), json.loads(run(f"certify NET {line} --sigma 0.75 --json")[1])
    assert (status, noisy["certified_accuracy"] > plain["certified_accuracy"] + 0.2) == (0, True)
    assert (tmp_path / "rows.csv").read_text("utf-8").count("True") == round(40 * noisy["certified_accuracy"])
    assert "Certified at L2 0 " in run("certify n --data mnist-5k --limit 5 --draws 100")[1]
    assert "--sigma" in run(f"certify NET {line}")[2]


def test_fine_tuning_tells_its_plan_and_what_it_changed(run):
    status, out, err = run("train --model NET --data mnist-5k --eps 0.15 --attack-steps 2 --epochs 2 --out robust")
    assert (status, "Fine-tuning for 2 epochs" in err) == (0, True)
    assert re.search(r"Epoch 1 of 2: .* left\nEpoch 2 of 2: .* s\n", out)
    before, after = (re.search(rf"{name} +([\d.]+)% +([\d.]+)%", out).groups() for name in ("before", "after"))
    assert float(after[0]) > float(before[0]) - 5
    assert float(after[1]) > float(before[1]) + 5
