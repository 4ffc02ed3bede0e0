"""Put the three studies' verdicts, figures and plots into the manual.

    python benchmarks/verdicts.py runs

`runs` holds the finished folders bio, kernel-vote and combined. In docs/verdicts.md, the text above the first study is
kept. It sums up the verdicts, so read it again after a new run.
"""

import shutil
import sys
from pathlib import Path

from unfooled.studies import bio
from unfooled.studies.reproducing import STUDIES

DOCS = Path(__file__).parents[1] / "docs"
LINKS = (
    "[The verdicts](../../verdicts.md) give each claim and the setting. [Concepts](../../concepts.md) explains ε, the "
    "norms and the attacks."
)


def main(runs: Path) -> None:
    page = DOCS / "verdicts.md"
    sections = [page.read_text("utf-8").partition(f"\n## {bio.TITLE}")[0]]
    for name in STUDIES:
        run, folder = runs / name, DOCS / "studies" / name
        folder.mkdir(parents=True, exist_ok=True)
        for path in run / "study.json", *run.glob("*.png"):
            shutil.copy(path, folder)
        figures = (run / "figures.md").read_text("utf-8")
        (folder / "figures.md").write_text(figures.replace("## Plots", f"{LINKS}\n\n## Plots", 1), "utf-8")
        verdicts = (run / "verdicts.md").read_text("utf-8")
        sections.append(f"{verdicts}\nSee also this study's [plots and tables](studies/{name}/figures.md).\n")
    page.write_text("\n".join(sections), "utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
