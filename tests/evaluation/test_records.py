"""Saving, resuming and comparing reports."""

import json

import pytest
import torch
from helpers import Lambda, labelled, small_cnn
from scipy import stats

import unfooled as uf
from unfooled.evaluation import statistics
from unfooled.evaluation.store import Store

THREAT = uf.Linf(0.01)


def test_a_report_comes_back_whole(tmp_path):
    net = small_cnn()
    report = uf.audit(net.train(), *labelled(net), [THREAT, uf.Linf(0.004)])
    report.save(tmp_path)
    loaded, stored = uf.Report.load(tmp_path), json.loads((tmp_path / "report.json").read_text())
    assert loaded.model_dump() == report.model_dump()
    assert torch.equal(loaded.examples, report.examples.cpu())
    assert (stored["format_version"], stored["clean_accuracy"], stored["robust_accuracy"]) == (
        2,
        1,
        report.robust_accuracy,
    )


def test_anothers_files_are_neither_read_nor_replaced(tmp_path):
    net = small_cnn()
    (tmp_path / "report.json").write_text('{"sales": 3}')
    with pytest.raises(uf.InputError, match="not written by unfooled"):
        uf.Report.load(tmp_path)
    with pytest.raises(uf.InputError, match="not written by unfooled"):
        uf.audit(net, *labelled(net), THREAT).save(tmp_path)
    with pytest.raises(uf.InputError, match="holds something else"):
        uf.audit(net, *labelled(net), THREAT, out=tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"sales": 3}']


def test_an_interrupted_audit_resumes_to_the_same_result(tmp_path, monkeypatch):
    net = small_cnn()
    x, y = labelled(net, 2100)
    net, saved, save = net.cpu(), [], Store.save_shard
    unbroken = uf.audit(net, x, y, THREAT, effort="quick")

    def interrupt(self, number, outcome):
        save(self, number, outcome)
        saved.append(number)
        if saved == [0, 1]:
            raise KeyboardInterrupt

    monkeypatch.setattr(Store, "save_shard", interrupt)
    with pytest.raises(KeyboardInterrupt):
        uf.audit(net, x, y, THREAT, effort="quick", out=tmp_path)
    for _ in range(2):
        resumed = uf.audit(net, x, y, THREAT, effort="quick", out=tmp_path)
        assert torch.equal(resumed.examples.cpu(), unbroken.examples.cpu())
        assert resumed.model_dump(exclude={"seconds"}) == unbroken.model_dump(exclude={"seconds"})
    assert saved == [0, 1, 2]


def test_an_audit_that_was_cut_short_is_finished_later(tmp_path):
    net = small_cnn()
    x, y = labelled(net)
    assert not uf.audit(net, x, y, THREAT, time_limit=1e-6, out=tmp_path).complete
    assert torch.equal(uf.audit(net, x, y, THREAT, out=tmp_path).examples, uf.audit(net, x, y, THREAT).examples)


def test_another_run_is_refused_and_not_mixed_in(tmp_path):
    model = Lambda(lambda x, net: net(x), net := small_cnn())
    x, y = labelled(net)
    uf.audit(model, x, y, THREAT, out=tmp_path)
    others = [
        ("model", (Lambda(model.function, small_cnn(seed=1)), x, y, THREAT)),
        ("model", (Lambda(lambda x, net: net(x.flip(2)), net), x, y, THREAT)),
        ("data set", (model, x[1:], y[1:], THREAT)),
        ("threat", (model, x, y, uf.Linf(0.02))),
    ]
    for what, arguments in others:
        with pytest.raises(uf.InputError, match=f"another {what}"):
            uf.audit(*arguments, out=tmp_path)


@pytest.mark.parametrize("hits", [0, 7, 40])
def test_the_interval_is_clopper_pearson(hits):
    expected = stats.binomtest(hits, 40).proportion_ci()
    assert statistics.interval((torch.arange(40) < hits).float()) == pytest.approx((expected.low, expected.high))


def test_paired_tests_agree_with_scipy():
    first, second = torch.tensor([1.0] * 9 + [0] * 2 + [1] * 20), torch.tensor([0.0] * 9 + [1] * 22)
    assert statistics.paired_test(first, second) == pytest.approx(stats.binomtest(2, 11).pvalue)
    assert statistics.paired_test(first, first) == 1
    first, second = torch.rand(2, 30, dtype=torch.float64)
    assert statistics.paired_test(first, second) == pytest.approx(stats.ttest_rel(first, second).pvalue)


def test_compare_pairs_the_images_that_are_shared_in_any_order():
    net = small_cnn()
    x, y = labelled(net, 80)
    small, large = (
        uf.audit(net, x[:60], y[:60], uf.Linf(0.002)),
        uf.audit(net, x[20:].flip(0), y[20:].flip(0), uf.Linf(0.03)),
    )
    (pair,) = uf.compare(small, large, uf.audit(net, *labelled(net, seed=9), THREAT)).differences
    assert (pair.first, pair.second, pair.images) == (0, 1, 40)
    assert pair.gain == pytest.approx(float(large.robust[20:].mean() - small.robust[20:].mean()))
    assert pair.p_value < 0.01


def test_a_damaged_block_is_done_again_and_one_of_other_code_is_refused(tmp_path, monkeypatch):
    gain, net = [1.0], small_cnn()
    x, y = labelled(net, 30)
    number = int(uf.audit(net, x, y, THREAT, effort="quick").robust[1:7].argmax()) + 1
    # Only one survivor shows the gain, so neither the digests nor the first answers do.
    model = Lambda(lambda z, net: net(z) * torch.where(near(z, x[number]), gain[0], 1)[:, None], net)
    expected = uf.audit(model, x, y, THREAT, effort="quick")
    with monkeypatch.context() as patch:
        patch.setattr(Store, "finish", lambda *_: None)
        uf.audit(model, x, y, THREAT, effort="quick", out=tmp_path)
    gain[0] = -1.0
    assert expected.robust[number]
    with pytest.raises(uf.InputError, match="another model"):
        uf.audit(model, x, y, THREAT, effort="quick", out=tmp_path)
    gain[0], content = 1.0, (block := tmp_path / "progress/00000.safetensors").read_bytes()
    block.write_bytes(content[:-8192] + bytes(4096) + content[-4096:])
    assert torch.equal(uf.audit(model, x, y, THREAT, effort="quick", out=tmp_path).examples, expected.examples)


def near(images, image):
    return (images - image).abs().flatten(1).amax(1) < 0.02


def test_an_open_report_keeps_its_examples_and_lets_go_of_a_file_that_is_replaced(tmp_path):
    net = small_cnn()
    x, y = labelled(net)
    old = uf.audit(net, x, y, THREAT, out=tmp_path)
    files, examples = [old.rows(name).file for name in ("images", "examples")], old.rows("examples")[:]
    new = uf.audit(net, x, y, uf.Linf(0.1), out=tmp_path, overwrite=True)
    assert all(file.closed for file in files)  # Windows can't replace a file that is open
    assert torch.equal(old.examples.cpu(), examples)
    assert (new.version, new.model_digest, new.data_digest) == (uf.__version__, old.model_digest, old.data_digest)
