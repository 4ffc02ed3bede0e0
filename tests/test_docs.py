"""The manual's Python examples run, and its verdicts are the studies' own."""

import re
from pathlib import Path

import api_reference
import pytest
import schedule_tables
import torch
from helpers import labelled, small_cnn

import unfooled as uf
from unfooled.reporting.studies import Study
from unfooled.studies.reproducing import STUDIES

ROOT = Path(__file__).parents[1]
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text("utf-8")
]
PAGES.remove(ROOT / "docs/for-a-paper.md")  # test_walkthroughs.py runs it, after the commands that it needs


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


def test_the_api_reference_is_that_of_the_docstrings():
    assert api_reference.PAGE.read_text("utf-8") == api_reference.page(), "run python docs/api_reference.py"


def test_the_algorithm_page_has_the_schedule_and_every_stage_of_a_report():
    page, net = (ROOT / "docs/algorithm.md").read_text("utf-8"), small_cnn()
    assert all(table in page for table in schedule_tables.tables()), "run python docs/schedule_tables.py"
    for stage in uf.audit(net, *labelled(net, 100), uf.Linf(0.01)).stages:
        name = stage.name.partition(", through")[0]
        assert (
            f"`{name}`" in page or f"`{name.removeprefix('self-check: ')}`" in page or f"`self-check: {name}`" in page
        )


@pytest.mark.parametrize("example", sorted(ROOT.glob("docs/examples/*.py")), ids=lambda path: path.name)
def test_the_page_on_extending_shows_the_example_files(example):
    assert example.read_text("utf-8") in (ROOT / "docs/extending.md").read_text("utf-8")


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", page.read_text("utf-8"))):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
