"""Files that earlier releases wrote still open, whole."""

import json
from pathlib import Path

import safetensors.torch
import torch

import unfooled as uf

RELEASED = Path(__file__).parent / "released"


def test_a_version_1_report_and_checkpoint_bear_each_other_out():
    report, net = uf.Report.load(RELEASED / "1"), uf.load(RELEASED / "1/net.safetensors")
    stored = json.loads((RELEASED / "1/report.json").read_bytes())
    assert stored.items() <= json.loads(report.model_dump_json()).items()
    tensors = safetensors.torch.load((RELEASED / "1/examples.safetensors").read_bytes())
    assert torch.equal(report.examples, tensors["examples"])
    assert torch.equal(uf.predict(net, report.images).argmax(1), report.clean_predictions)
    assert torch.equal(uf.predict(net, report.examples).argmax(1), report.predictions)
    assert (uf.feedback.rule_of(net), net.class_names) == ("fa", ("a", "b", "c"))
    assert "accuracy under attack" in uf.reporting.audit_page(report)


def test_a_version_2_checkpoint_opens_with_its_defence():
    vote = uf.load(RELEASED / "2/vote.safetensors")
    stored = safetensors.torch.load((RELEASED / "2/answers.safetensors").read_bytes())
    assert (vote.quorum, vote.transformation.steps, vote.transformation.d) == (2, 3, 2)
    assert torch.equal(vote.samples, stored["samples"])
    assert torch.allclose(uf.predict(vote.net, stored["images"]), stored["scores"], atol=1e-5)
