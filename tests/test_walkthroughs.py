"""Both walkthroughs run as they are written, with a tiny network in place of timm's and digits as the photographs."""

import re
import shlex
import sys
from pathlib import Path

import pytest

import unfooled as uf
from unfooled.cli import main
from unfooled.data.pictures import png

DOCS = Path(__file__).parents[1] / "docs"
NETWORK = """from torch import nn

def build():
    return nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(1, 4, 5, 2), nn.ReLU(), nn.Flatten(), nn.Linear(100, 3))
"""


def test_both_run_and_leave_what_they_promise(digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("tiny.py").write_text(NETWORK)
    for name, split, count in ("train", digits.train, 100), ("test", digits.test, 2):
        for label in range(3):
            (folder := Path("photos", name, str(label))).mkdir(parents=True)
            for number, image in enumerate(split.images[split.labels == label][:count]):
                (folder / f"{number}.png").write_bytes(png(image))
    text = "".join((DOCS / name).read_text("utf-8") for name in ("before-a-release.md", "for-a-paper.md"))
    text, names = re.sub(r"timm:\w+", "tiny.py:build", text), {}
    for line in re.findall(r"^unfooled (.*)", text, re.MULTILINE):
        with pytest.raises(SystemExit, match=r"^0$"):
            main(shlex.split(line))
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, names)
    promised = re.findall(r"`([\w-]+/\w+\.(?:html|csv|tex|json))`", text)
    assert len(promised) >= 7
    assert all(Path(each).stat().st_size for each in promised)
    assert names["curve"].trusted
    assert [part.norm for part in uf.Report.load("union").parts] == ["linf", "l2", "l1"]
