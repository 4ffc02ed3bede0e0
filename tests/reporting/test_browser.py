"""A report in Chromium."""

import shutil

import pytest
from PIL import Image

from unfooled.cli import main

CLASS, FILE = "<img src=x onerror=alert(1)>&amp;", '"><svg onload=alert(2)><script src=evil.js>.png'


@pytest.fixture
def page():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program).new_page(viewport={"width": 375, "height": 700})


def test_names_stay_text_and_nothing_is_fetched(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, shade in (CLASS, 0), ("plain", 255):
        (folder := tmp_path / "<b>data" / name).mkdir(parents=True)
        for number in range(3):
            Image.new("L", (8, 8), shade).save(folder / f"{number}{FILE}")
    for line in "train --epochs 40 --no-augment --out <i>net", "audit <i>net --eps 0.3 --out audit":
        with pytest.raises(SystemExit, match="0"):
            main([*line.split(), "--data", "<b>data"])
    events = []
    for kind in "console", "pageerror", "dialog":
        page.on(kind, events.append)
    page.on("request", lambda request: request.url.startswith("data:") or events.append(request.url))
    page.goto(address := (tmp_path / "audit/report.html").as_uri())
    text = page.inner_text("body")
    assert all(name in text for name in (f"{CLASS}/0{FILE}", "<i>net", "<b>data"))
    assert events == [address]
    assert page.locator("script, svg, [onerror]").count() == 0
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
