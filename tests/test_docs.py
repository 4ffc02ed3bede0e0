"""The manual's Python examples run, and its verdicts are the studies' own."""

import re
from pathlib import Path

import pytest
import torch
from helpers import labelled, small_cnn

import unfooled as uf
from unfooled.reporting.studies import Study
from unfooled.studies.reproducing import STUDIES

ROOT = Path(__file__).parents[1]
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_leave_a_result(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = torch.nn.Sequential(torch.nn.Identity(), small_cnn())
    images, labels = labelled(model)
    names = {
        "uf": uf,
        "torch": torch,
        "model": model,
        "other_model": small_cnn(seed=1),
        "images": images,
        "labels": labels,
    }
    for example in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(example, names)
    assert any(isinstance(value, uf.Report | uf.attacks.Result | uf.training.History) for value in names.values())


@pytest.mark.parametrize("name", STUDIES)
def test_the_page_of_verdicts_is_what_the_studies_stored(name):
    record = Study.model_validate_json((ROOT / "docs/studies" / name / "study.json").read_bytes())
    assert record.scale == "laptop"
    assert record.markdown() in (ROOT / "docs/verdicts.md").read_text("utf-8")
