"""Audits that are larger than memory, run out of it, or are interrupted."""

import copy
import json
import pickle
import shutil

import pytest
import safetensors.torch
import torch
from helpers import Lambda, labelled, small_cnn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import unfooled as uf
from unfooled.runtime.storage import DiskTensor

THREAT = uf.Linf(0.01)


def test_with_a_folder_the_images_stay_on_disk_until_they_are_asked_for(tmp_path):
    net = small_cnn()
    x, y = (each.cpu() for each in labelled(net, 2100))
    pixels = (x * 255).to(torch.uint8)
    expected = uf.audit(net, pixels, y, THREAT, effort="quick")
    report = uf.audit(net, DataLoader(TensorDataset(pixels, y), 77), threat=THREAT, effort="quick", out=tmp_path / "a")
    uf.reporting.audit_page(report), uf.compare(report, expected), report.save(tmp_path / "b")
    assert all(isinstance(report.rows(name), DiskTensor) for name in ("images", "examples"))
    stored = safetensors.torch.load((tmp_path / "b/examples.safetensors").read_bytes())
    copies = copy.deepcopy(report), pickle.loads(pickle.dumps(report))
    shutil.rmtree(tmp_path / "a")
    for examples in stored["examples"], report.examples, *(each.examples for each in copies):
        assert torch.equal(examples, expected.examples)
    assert torch.equal(stored["images"], pixels / 255)


def test_a_stream_is_read_only_once(tmp_path):
    net = small_cnn()
    x, y = labelled(net, 70)
    pairs = zip(x.cpu(), y.cpu(), strict=True)

    class Stream(IterableDataset):
        def __iter__(self):
            return pairs

    report = uf.audit(net, Stream(), threat=THREAT, out=tmp_path)
    assert torch.equal(report.robust, uf.audit(net, x, y, THREAT).robust)


def small_device(net, sizes):
    def forward(x, net):
        sizes.append(len(x))
        if len(x) > 9:
            raise torch.OutOfMemoryError
        return net(x)

    return Lambda(forward, net)


def test_the_batch_is_halved_until_it_fits_and_that_is_stored(tmp_path):
    net, sizes = small_cnn(), []
    x, y = labelled(net, 70)
    report = uf.audit(small_device(net, sizes), x, y, THREAT, out=tmp_path)
    assert torch.equal(report.robust, uf.audit(net, x, y, THREAT).robust)
    assert sum(size > 9 for size in sizes) <= 3
    assert json.loads((tmp_path / "run.json").read_text())["batch_size"] == 8
    (tmp_path / "report.json").unlink()
    sizes.clear()
    uf.audit(small_device(net, sizes), x, y, THREAT, out=tmp_path)
    assert max(sizes) == 8
    assert uf.attacks.PGD()(small_device(net, sizes), x, y, uf.Linf(0.3)).success.all()


@pytest.mark.parametrize(("stop", "reached"), [(0.2, 1000), (0.8, 2000)])
def test_ctrl_c_leaves_a_report_that_its_examples_bear_out(tmp_path, stop, reached, monkeypatch):
    monkeypatch.setattr("unfooled.evaluation.subject.MEMORY_PER_THOUSAND", 2**60)  # small shards on any GPU
    net, calls, last = small_cnn(), [], [None]
    x, y = labelled(net, 2000)

    def forward(x, net):
        calls.append(x.requires_grad)
        if sum(calls) == last[0] and x.requires_grad:
            raise KeyboardInterrupt
        return net(x)

    model = Lambda(forward, net)
    unbroken = uf.audit(model, x, y, THREAT)
    last[0] = int(stop * sum(calls))
    calls.clear()
    with pytest.raises(KeyboardInterrupt):
        uf.audit(model, x, y, THREAT, out=tmp_path)
    partial = uf.Report.load(tmp_path)
    assert (len(partial.robust), partial.complete, partial.trusted) == (reached, False, False)
    assert partial.findings[-1].code == "interrupted"
    assert torch.equal(partial.robust.bool(), (uf.predict(net, partial.examples).argmax(1) == y[:reached]).cpu())
    assert unbroken.robust[:reached].mean() <= partial.robust_accuracy < 0.9
    assert torch.equal(uf.audit(model, x, y, THREAT, out=tmp_path).examples, unbroken.examples)
