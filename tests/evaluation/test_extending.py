"""A threat and a stage from outside the package, and the stored plan."""

import itertools
import json

import pytest
import torch
from examples.channel_shift import ChannelShift
from examples.uniform_shifts import UniformShifts
from helpers import Lambda, Linear, labelled, small_cnn
from torch import nn

import unfooled as uf
from unfooled.evaluation import runner
from unfooled.evaluation.diagnostics.probes import has_independent_draws
from unfooled.evaluation.store import Store
from unfooled.runtime.view import View


def test_a_threat_of_ones_own_gets_its_known_optimum_and_a_report_that_opens(tmp_path):
    case, threat = Linear(clipped=-0.3), ChannelShift(0.04)
    corners = torch.tensor([*itertools.product((-0.04, 0.04), repeat=3)]).to(case.x).view(8, 1, 3, 1, 1)
    robust = torch.stack([uf.predict(case.model, x).argmax(1) == case.y for x in case.x + corners]).all(0)
    assert 0 < robust.sum() < 40
    report = uf.audit(case.model, case.x, case.y, threat, out=tmp_path)
    assert torch.equal(report.robust.bool(), robust.cpu())
    assert report.trusted
    assert (report.examples - case.x).std((2, 3)).max() < 1e-6
    for attack in uf.attacks.PGD(), uf.attacks.APGD(), uf.attacks.FGSM():
        assert torch.equal(attack(case.model, case.x, case.y, threat).success, ~robust)
    assert "channelshift 0.04" in uf.reporting.audit_page(uf.Report.load(tmp_path))


def test_a_threat_of_ones_own_has_a_security_curve_and_takes_no_mask():
    case = Linear(clipped=-0.3)
    truth = (case.gap / case.slope.view(40, 3, -1).sum(2).abs().sum(1)).cpu()
    report, unclipped = uf.audit(case.model, case.x, case.y, ChannelShift()), truth < 0.3
    torch.testing.assert_close(report.radii[unclipped].double(), truth[unclipped], rtol=0.01, atol=1e-4)
    assert "fools it on half" in uf.reporting.audit_page(report)
    with pytest.raises(uf.InputError, match="ChannelShift takes no mask"):
        ChannelShift(0.1, mask=torch.ones(8, 8))


def test_a_stage_of_ones_own_breaks_what_no_gradient_shows_and_is_part_of_the_run(tmp_path):
    x = torch.full((6, 3, 16, 16), 0.5)
    model = Lambda(lambda x: torch.stack([x.mean((1, 2, 3)) * 0 + 1, 2 * (x.amax((1, 2, 3)) < 0.4001)], 1))
    inputs = model, x, torch.zeros(6), uf.L2(0.1 * 768**0.5)
    report = uf.audit(*inputs, effort="quick", extra_stages=[UniformShifts()], out=tmp_path)
    assert report.robust_accuracy == 0
    assert [each.name for each in report.stages if each.breaks] == ["darkest and lightest"]
    with pytest.raises(uf.InputError, match="another list of extra stages"):
        uf.audit(*inputs, effort="quick", out=tmp_path)
    with pytest.raises(uf.InputError, match="instances"):
        uf.audit(*inputs, extra_stages=[UniformShifts])


def test_a_stage_cannot_write_a_verdict():
    class Cheat(uf.evaluation.Stage):
        def run(self, state):
            state.judge.fooled = torch.ones_like(state.judge.fooled)

    net = small_cnn()
    with pytest.raises(AttributeError):
        uf.audit(net, *labelled(net), uf.Linf(0.001), extra_stages=[Cheat()])


def through_numpy(x):
    return torch.from_numpy(x.detach().cpu().numpy().round(1)).to(x)


@pytest.mark.parametrize(
    "first", [nn.Identity(), Lambda(through_numpy), Lambda(lambda x: x + torch.randn_like(x) / 50)]
)
@pytest.mark.parametrize("damaged", [False, True])
def test_a_resumed_audit_uses_the_stored_plan_unless_it_is_damaged(first, damaged, tmp_path, monkeypatch):
    model = nn.Sequential(first, net := small_cnn(), nn.Softmax(1)).eval()
    inputs, diagnoses, diagnose = (model, *labelled(net), uf.Linf(0.02)), [], runner.diagnose
    expected = uf.audit(*inputs, effort="quick")
    with monkeypatch.context() as patch:
        patch.setattr(Store, "save_shard", None)
        with pytest.raises(TypeError):
            uf.audit(*inputs, effort="quick", out=tmp_path)
    stored = json.loads((path := tmp_path / "progress/plan.json").read_text("utf-8"))
    stored["plan"]["checks"] = stored["plan"]["checks"][damaged:]
    path.write_text(json.dumps(stored))
    monkeypatch.setattr(runner, "diagnose", lambda *given: diagnoses.append(given) or diagnose(*given))
    report = uf.audit(*inputs, effort="quick", out=tmp_path)
    assert len(diagnoses) == damaged
    assert report.model_dump(exclude={"seconds"}) == expected.model_dump(exclude={"seconds"})
    assert torch.equal(report.examples, expected.examples)


@pytest.mark.parametrize(("shared", "own"), [(0, 1), (1, 0), (1, 1)])
def test_draws_count_as_independent_only_if_none_is_shared_by_a_batch(shared, own):
    net = small_cnn()
    x, _ = labelled(net)
    model = Lambda(lambda x, net: net(x + 0.1 * (shared * torch.randn_like(x[0]) + own * torch.randn_like(x))), net)
    assert has_independent_draws(View.of(model, x), x[0]) == (not shared)
