"""The table of the usual attacks."""

import csv
import json

import pytest
import torch
from helpers import Lambda, Linear, labelled, small_cnn

import unfooled as uf
from unfooled.attacks import FGSM, PGD, Square

NAMES = ["Clean", "FGSM", "PGD-20", "PGD-100", "APGD-CE", "APGD-T", "FAB", "Square", "Transfer", "Audit", "Worst case"]


def test_every_row_is_its_attacks_own_figure_and_the_worst_case_is_the_known_one():
    case = Linear(count=20)
    distances = case.distance(uf.Linf).sort().values
    inputs = case.model, case.x, case.y, uf.Linf(float(distances[9:11].mean()))
    found = uf.evaluate(*inputs, via=Linear(seed=1).model, seeds=2, seed=5)
    assert [row.name for row in found.rows] == NAMES
    assert (found["Clean"].accuracy, found["Worst case"].accuracy, found.trusted) == (1, 0.5, True)
    assert found["Worst case"].right == (case.distance(uf.Linf) > found.radius).tolist()
    assert found["Transfer"].accuracy > 0.7
    assert found["PGD-20"].by_seed == [int((~PGD(20)(*inputs, seed=seed).success).sum()) / 20 for seed in (5, 6)]
    assert found["Worst case"].interval == pytest.approx((0.272, 0.728), abs=1e-3)


def test_the_worst_case_of_a_random_model_is_not_its_unluckiest_draw():
    coin = Lambda(lambda x: torch.randn(len(x), 2) + torch.tensor([1.2, 0]) + 0 * x[:, 0, 0, :2])
    attacks = {f"PGD-{steps}": PGD(steps) for steps in (1, 2, 3)}
    found = uf.evaluate(coin, torch.rand(100, 1, 2, 2), [0] * 100, uf.Linf(0.1), attacks=attacks, effort="quick")
    assert [row.accuracy for row in found.rows] == pytest.approx([0.802] * 6, abs=0.04)


def test_attacks_that_cannot_run_are_named_and_names_stay_text(tmp_path):
    net = small_cnn()
    model, attacks = Lambda(lambda x, net: net(x.detach()), net), {"=1+1 & 5%": FGSM(), "Square": Square()}
    found = uf.evaluate(model, *labelled(net), uf.L1(0.5), attacks=attacks, seeds=1, model_name=r"\input{a_b}")
    assert [row.note for row in found.rows[1:3]] == ["It finds no gradient.", "It has no L1 form."]
    uf.reporting.save_evaluation(found, tmp_path)
    rows = list(csv.DictReader((tmp_path / "evaluation.csv").read_text("utf-8").splitlines()))
    assert (rows[1]["attack"], rows[1]["accuracy"]) == ("'=1+1 & 5%", "")
    assert float(rows[-1]["accuracy"]) == found["Audit"].accuracy
    latex = (tmp_path / "evaluation.tex").read_text("utf-8")
    assert r"=1+1 \& 5\% & -" in latex
    assert r"\textbackslash{}input\{a\_b\}" in latex
    assert uf.evaluation.Evaluation(**json.loads((tmp_path / "evaluation.json").read_text("utf-8"))) == found


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"attacks": ["pgd"]}, "pgd-20"), ({"attacks": {"Audit": PGD()}}, "other than"), ({"seeds": 0}, "seeds")],
)
def test_bad_options_are_refused(options, cause):
    net = small_cnn()
    with pytest.raises(uf.InputError, match=cause):
        uf.evaluate(net, *labelled(net), uf.Linf(0.1), **options)
