import json
from itertools import pairwise

import pipelines
import pytest
import torch
from helpers import Lambda, Linear, labelled, small_cnn

import unfooled as uf
from unfooled.cli import main
from unfooled.evaluation import subject, substitute


class Service:
    """A remote model, which counts what it is sent."""

    def __init__(self, net, labels=False, fails_after=None):
        self.run, self.labels, self.shown, self.fails_after = pipelines.sealed(net), labels, 0, fails_after
        self.device = next(net.parameters()).device

    def __call__(self, array):
        assert 0 <= array.min() <= array.max() <= 1
        self.shown += len(array)
        if self.fails_after and self.shown > self.fails_after:
            raise KeyboardInterrupt
        with torch._C.DisableTorchFunction():
            scores = self.run(torch.from_numpy(array.copy()).to(self.device)).cpu().numpy()
        return scores.argmax(1) if self.labels else scores


@pytest.fixture(scope="module")
def case():
    net = small_cnn()
    return net, *labelled(net, 30)


@pytest.mark.parametrize("labels", [False, True])
@pytest.mark.parametrize("threat", [uf.Linf(0.01), uf.L2(0.1), uf.L1(0.6)], ids=str)
def test_queries_alone_come_near_the_white_box_figure_within_their_budget(threat, labels, case):
    net, x, y = case
    service, truth = Service(net, labels), uf.audit(net, x, y, threat).robust_accuracy
    report = uf.audit(service, x, y, threat, queries=1500, effort="quick")
    assert 0.15 < truth < 0.85
    assert report.robust_accuracy <= truth + (0.2 if labels else 0.07)
    assert service.shown <= 1500 * len(x)
    assert not report.trusted
    assert "via" in report.findings[-1].message
    assert torch.equal(uf.predict(net, report.examples).argmax(1).cpu(), report.predictions)
    queries, accuracies = zip(*((point.queries, point.accuracy) for point in report.query_curve), strict=True)
    assert (queries[0], accuracies[0], accuracies[-1]) == (0, report.clean_accuracy, report.robust_accuracy)
    assert list(queries) == sorted(queries)
    assert queries[-1] == pytest.approx(service.shown / len(x), rel=0.05)
    assert all(before >= after - 1e-6 for before, after in pairwise(accuracies))
    assert "Accuracy against queries" in uf.reporting.audit_page(report)


@pytest.mark.parametrize("queries", [20, 45, 100, 333])
@pytest.mark.parametrize("kind", ["scores", "labels", "gradients"])
def test_a_budget_is_never_exceeded_and_a_cut_audit_is_not_trusted(kind, queries, case):
    net, x, y = case
    service, shown = Service(net, kind == "labels"), []
    model = Lambda(lambda x, net: shown.append(len(x)) or net(x), net) if kind == "gradients" else service
    try:
        report = uf.audit(model, x, y, [uf.Linf(0.01), uf.Linf(0.005)], queries=queries)
    except uf.InputError as error:
        assert "too small even to test" in str(error)  # noqa: PT017
        assert queries * len(x) < 2000
    else:
        assert not report.trusted or report.robust_accuracy == uf.audit(net, x, y, uf.Linf(0.01)).robust_accuracy
    assert service.shown + sum(shown) <= queries * len(x)


@pytest.mark.parametrize("labels", [False, True])
def test_a_twin_gives_the_white_box_figure_and_another_network_earns_no_trust(labels, case):
    net, x, y = case
    threat, options = uf.Linf(0.01), {"effort": "quick", "queries": 400}
    report = uf.audit(Service(net, labels), x, y, threat, via=net, **options)
    assert report.trusted
    assert torch.equal(report.robust, uf.audit(net, x, y, threat).robust)
    other = uf.audit(Service(net, labels), x, y, threat, via=small_cnn(seed=3), **options)
    assert not other.trusted
    assert other.query_curve
    with pytest.raises(uf.InputError, match=r"via gives scores for 3 classes|model's classes are 0 to 2"):
        uf.audit(Service(net, labels), x, y, threat, via=small_cnn(classes=3))


def test_the_substitute_is_trained_once_for_all_shards_and_resumes(case, tmp_path, monkeypatch):
    net, x, y = case
    runs, train = [], substitute.train_substitute
    monkeypatch.setattr(substitute, "train_substitute", lambda *given: runs.append(1) or train(*given))
    monkeypatch.setattr(subject, "shard_size", lambda _: 5)
    options = {"threat": uf.Linf(0.01), "queries": 300, "effort": "quick"}
    whole = uf.audit(Service(net), x, y, **options)
    assert len(runs) == 1
    with pytest.raises(KeyboardInterrupt):
        uf.audit(Service(net, fails_after=5000), x, y, out=tmp_path, **options)
    resumed = uf.audit(Service(net), x, y, out=tmp_path, **options)
    assert len(runs) == 2
    assert torch.equal(resumed.examples, whole.examples)
    assert uf.Report.load(tmp_path).query_curve == resumed.query_curve
    for changed in {"queries": 301}, {"via": net}:
        with pytest.raises(uf.InputError, match=r"another (budget of queries|second model)"):
            uf.audit(Service(net), x, y, out=tmp_path, **options | changed)


def test_a_linear_model_in_numpy_is_solved_exactly():
    case = Linear()
    threat = uf.Linf(float(case.distance(uf.Linf).quantile(0.5)))
    report = uf.audit(Service(case.model), case.x, case.y, threat, effort="quick")
    assert torch.equal(report.robust.bool(), case.distance(uf.Linf).cpu() > threat.eps)
    assert report.trusted


def test_the_command_takes_a_function_a_budget_and_a_twin(checkpoint, tmp_path, capsys):
    (tmp_path / "client.py").write_text(
        f"import unfooled as uf\ndef connect():\n    net = uf.load({str(checkpoint)!r})\n"
        "    return lambda images: uf.predict(net, images.tolist()).argmax(1).tolist()\n"
    )
    common = ["--data", "mnist-5k", "--limit", "30", "--eps", "0.1", "--json", "--device", "cpu"]
    reports = []
    for more in [f"{tmp_path}/client.py:connect", "--via", str(checkpoint), "--queries", "300"], [str(checkpoint)]:
        with pytest.raises(SystemExit, match="0"):
            main(["audit", *more, *common])
        reports.append(json.loads(capsys.readouterr().out))
    assert reports[0]["robust_accuracy"] == reports[1]["robust_accuracy"]
