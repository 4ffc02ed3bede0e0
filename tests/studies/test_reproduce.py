import dataclasses
import json
import os
from functools import partial

import pytest
import torch
from in_workers import labels_and_process, total_and_process
from scipy import stats

import unfooled as uf
from unfooled.cli import main
from unfooled.reporting.studies import Claim, Study
from unfooled.studies import SCALES, bio, combined, reproduce
from unfooled.studies.cache import Network, Step, StudyCache, correct
from unfooled.studies.estimates import Outcomes
from unfooled.studies.schedule import run_steps

FILES = {
    "bio": {f"figure-{name}.png" for name in ("2a", "2b", "3a", "3b", "3c", "3d")} | {"brightness.png", "rotation.png"},
    "kernel-vote": {"ablations.png", "figure-4.png"},
    "combined": {"combined.png"},
}


@pytest.mark.parametrize("study", FILES)
def test_a_study_runs_at_smoke_scale_and_a_second_run_only_reads(study, tmp_path, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["reproduce", study, "--scale", "smoke", "--out", str(tmp_path)])
    assert ("This should take" in (printed := capsys.readouterr().out), "The study tests" in printed) == (True, True)
    assert {path.name for path in tmp_path.glob("*.*")} >= FILES[study] | {"report.html", "verdicts.md", "figures.md"}
    assert not list(tmp_path.glob("*.svg"))
    assert all((tmp_path / name).read_bytes().startswith(b"\x89PNG") for name in FILES[study])
    record = Study.model_validate_json((tmp_path / "study.json").read_bytes())
    assert all(claim.protocol.low <= claim.protocol.value <= claim.protocol.high for claim in record.claims)
    assert any(claim.audit for claim in record.claims)
    assert all((claim.verdict == "no verdict") == ("vote" not in claim.text + claim.measure) for claim in record.claims)
    said = []
    assert reproduce(study, tmp_path, scale="smoke", say=said.append) == record
    assert len(said) == 1
    with pytest.raises(uf.InputError, match="another scale"):
        reproduce(study, tmp_path, scale=dataclasses.replace(SCALES["smoke"], seeds=3))


def test_a_long_step_resumes_shard_by_shard_and_networks_are_shared(tmp_path):
    network, said, seen = Network("cnn", "mnist-5k", sizes={"width": 2}, recipe={"steps": 5}), [], []

    def measure(net, x, y):
        seen.append(len(x))
        if len(seen) == 2:
            raise KeyboardInterrupt
        return {"right": correct(net, x, y), "label": y}

    def run(out):
        cache = StudyCache(tmp_path / out, tmp_path / "networks", None, torch.device("cpu"))
        return run_steps(cache, [Step("one", [network], 40, 1e9, measure)], 1, said.append)["one"]

    with pytest.raises(KeyboardInterrupt):
        run("a")
    assert run("a")["label"] == list(range(10)) * 4
    assert seen == [16, 16, 16, 8]
    assert json.dumps(run("a")) == json.dumps(run("b"))
    assert sum("Training" in line for line in said) == 1
    step = next(tmp_path.glob("a/steps/*.json"))
    for content in step.read_text()[:-9], '{"columns": {}}', step.read_text().replace("1.0", "0.0"):
        step.write_text(content)
        with pytest.raises(uf.InputError, match=f"{step.name} is damaged. Remove it"):
            run("a")
    step.unlink()
    assert json.dumps(run("a")) == json.dumps(run("b"))


def test_workers_share_the_steps_in_an_order_that_lets_each_read_what_it_needs(tmp_path):
    cache = StudyCache(tmp_path, tmp_path / "networks", None, torch.device("cpu"))
    nets = [Network("cnn", "mnist-5k", sizes={"width": 2}, recipe={"steps": 5})]
    first = Step("first", nets, 40, 1e9, labels_and_process)
    second = Step("second", nets, 1, 1e12, partial(total_and_process, cache, first), after=[first])
    timed = dataclasses.replace(second, name="timed", alone=True)
    results = run_steps(cache, [first, second, timed], 2, print)
    assert results["first"]["label"] == list(range(10)) * 4
    assert results["second"]["total"] == results["timed"]["total"] == [180]
    assert results["timed"]["process"] == [os.getpid()]
    assert os.getpid() not in results["first"]["process"] + results["second"]["process"]


def test_a_step_keeps_its_shards_when_they_come_to_have_another_size(tmp_path):
    cache = StudyCache(tmp_path, tmp_path, None, torch.device("cpu"))
    small = Step("one", [], 100, 1e9, labels_and_process)
    (tmp_path / "steps").mkdir()
    list(cache.shards(small))[1].touch()
    assert list(cache.shards(dataclasses.replace(small, passes=1)).values()) == [
        range(16),
        range(16, 32),
        range(32, 100),
    ]


def test_signs_and_the_true_gradient_outlast_an_underflow_of_cross_entropy(digits, tmp_path):
    cache, network = StudyCache(tmp_path, tmp_path, None, torch.device("cpu")), Network("cnn", "mnist-5k", rule="fa")
    net, x = cache.untrained(network).eval(), digits.test[:8].images
    y = uf.predict(net, x).argmax(1)
    expected = [uf.feedback.alignment(net, *pair).sign_agreement for pair in zip(x.split(1), y.split(1), strict=True)]
    assert bio.agreement(cache, network, net, x, y)["after"].tolist() == pytest.approx(expected, abs=0.01)
    net.register_forward_hook(lambda _net, _x, scores: 1e7 * scores)
    assert bio.agreement(cache, network, net, x, y)["after"].tolist() == pytest.approx([0.5] * 8, abs=0.2)
    columns = bio.fgsm([0.5], net, net, x, y)
    assert columns["white 0.5"].all()
    (gradient,) = torch.autograd.grad(net(x.requires_grad_()).topk(2).values.diff().sum(), x)
    robust = uf.predict(net, (x + 0.5 * gradient.sign()).clamp(0, 1)).argmax(1) == y
    assert torch.equal(columns["true 0.5"], robust)
    assert not robust.all()


def test_a_training_method_is_judged_on_all_seeds_and_a_vote_against_its_own_network():
    def right(system, seed):
        """The first CNN is lucky. Feedback alignment helps only with that seed, and the vote adds 20 points to it."""
        count = 20 + 30 * (seed == 0) * (1 + (combined.FA in system)) + 20 * (combined.VOTE in system)
        return [1.0] * count + [0.0] * (100 - count)

    results = {
        f"{combined.name_of(system)}, seed {seed}": dict.fromkeys(("bim", "audit"), right(system, seed))
        for system in combined.SYSTEMS
        for seed in combined.seeds_of(SCALES["laptop"], system)
    }
    alignment, vote, *_ = combined.Analysis(SCALES["laptop"], results).claims()
    assert (alignment.seeds, alignment.audit.value, alignment.verdict) == (3, pytest.approx(0.1), "too close to tell")
    assert (vote.seeds, vote.audit.value, vote.verdict) == (None, pytest.approx(0.2), "holds")


def test_bio_plans_and_gathers_every_seed(tmp_path):
    planned = bio.steps(StudyCache(tmp_path, tmp_path, None, torch.device("cpu")), SCALES["laptop"])
    audits = [step for step in planned if step.name.startswith("MNIST, attention") and "audit" in step.name]
    assert [step.networks[0].seed for step in audits] == [0, 1, 2]
    results = {step.name: {"audit 0.3": [float(n > 0)] * 10} for n, step in enumerate(audits)}
    found = bio.Analysis(SCALES["laptop"], results).of("MNIST", bio.ATTENTION, "audit", 0.3)
    assert found.estimate.value == pytest.approx(2 / 3)


def test_intervals_over_images_and_over_seeds():
    first, second = [1.0] * 60 + [0] * 40, [1.0] * 40 + [0] * 55 + [1] * 5
    estimate = Outcomes.of([first]).estimate
    assert (estimate.low, estimate.high) == pytest.approx(tuple(stats.binomtest(60, 100).proportion_ci()))
    gain = (Outcomes.of([[*first, 1, 1]]) - Outcomes.of([second])).estimate
    assert (gain.low, gain.high) == pytest.approx(tuple(stats.ttest_rel(first, second).confidence_interval()))
    assert gain.p_value == pytest.approx(stats.binomtest(5, 25).pvalue)
    assert Outcomes.of([first, second]).estimate.low < 0.1 < 0.45 < Outcomes.of([first, first]).estimate.low


@pytest.mark.parametrize(
    ("hits", "below", "verdict"),
    [
        (70, False, "holds"),
        (55, False, "too close to tell"),
        (30, False, "fails"),
        (30, True, "holds"),
        (70, True, "fails"),
    ],
)
def test_the_verdict_follows_the_audit(hits, below, verdict):
    protocol, audit = (Outcomes.of([[1.0] * count + [0] * (100 - count)]).estimate for count in (99, hits))
    assert (
        Claim(text="", measure="", paper="", protocol=protocol, audit=audit, bound=0.5, below=below).verdict == verdict
    )


@pytest.mark.parametrize(("seeds", "verdict"), [(1, "no verdict"), (2, "no verdict"), (3, "holds"), (None, "holds")])
def test_a_training_method_needs_three_seeds_for_a_verdict(seeds, verdict):
    gain = (Outcomes.of([[1.0] * 100]) - Outcomes.of([[0.0] * 100])).estimate
    claim = Claim("It helps.", "The gain", "", gain, gain, seeds=seeds)
    study = Study(name="", title="", scale="", departures=[], claims=[claim], tables=[], plots=[])
    assert (claim.verdict, study.conclusions()) == (verdict, ["It helps."] * (verdict == "holds"))
    assert ("p =" in study.markdown()) == (seeds is None)
