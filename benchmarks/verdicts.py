"""Put the three studies' verdicts, figures and plots into the manual.

    python benchmarks/verdicts.py runs

`runs` holds the finished folders bio, kernel-vote and combined. The text above the first study on the page is kept.
"""

import shutil
import sys
from pathlib import Path

from unfooled.studies.reproducing import STUDIES

DOCS = Path(__file__).parents[1] / "docs"


def main(runs: Path) -> None:
    page = DOCS / "verdicts.md"
    sections = [page.read_text("utf-8").partition("\n## ")[0]]
    for name in STUDIES:
        folder = DOCS / "studies" / name
        folder.mkdir(parents=True, exist_ok=True)
        for pattern in "study.json", "figures.md", "*.svg", "*.png":
            for path in (runs / name).glob(pattern):
                shutil.copy(path, folder)
        verdicts = (runs / name / "verdicts.md").read_text("utf-8")
        sections.append(f"{verdicts}\n[Plots and tables](studies/{name}/figures.md)\n")
    page.write_text("\n".join(sections), "utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
