"""The package keeps the layout of docs/architecture.md."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src/unfooled"
ROWS = [
    ["cli"],
    ["studies"],
    ["reporting"],
    ["evaluation", "training", "io"],
    ["attacks", "defenses"],
    ["gradients"],
    ["models", "feedback", "data"],
    ["runtime"],
    ["threats", "errors"],
]
ROW_OF = {name: number for number, row in enumerate(ROWS) for name in row}
SOURCES = {path: path.read_text("utf-8") for path in PACKAGE.rglob("*.py")}


def imported_by(path):
    """The packages that a file imports, inside functions too. `import unfooled` reaches the whole public API."""
    for node in ast.walk(ast.parse(SOURCES[path])):
        if isinstance(node, ast.ImportFrom | ast.Import):
            assert not getattr(node, "level", 0), "imports are absolute"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for top, *rest in (f"{prefix}{each.name}".split(".") for each in node.names):
                if top == "unfooled" and rest != ["__version__"]:
                    yield rest[0] if rest and rest[0] in ROW_OF else "reporting"


def test_a_package_imports_from_the_rows_below_or_from_a_neighbour_that_does_not_import_it_back():
    graph = {name: set() for name in ROW_OF}
    for path in SOURCES:
        if (owner := path.relative_to(PACKAGE).parts[0].removesuffix(".py")) not in ("__init__", "__main__"):
            graph[owner] |= (used := set(imported_by(path)) - {owner})
            assert not {name for name in used if ROW_OF[name] < ROW_OF[owner]}, path
    TopologicalSorter(graph).prepare()  # raises if there is a cycle
    assert "defenses" not in graph["evaluation"]


def test_at_most_three_modules_lie_loose_at_the_top():
    assert len(list(PACKAGE.glob("*.py"))) <= 3


def test_the_tests_mirror_the_packages():
    assert {path.parent.name for path in ROOT.glob("tests/*/test_*.py")} == set(ROW_OF) - {"errors"}


def test_only_the_threats_ask_which_threat_they_have():
    asking = re.compile(r"(isinstance|issubclass)\([^()]*\b(Linf|L2|L1)\b|\.norm (==|!=|in) [(\[]?\"")
    assert not [path for path, text in SOURCES.items() if path.parent.name != "threats" and asking.search(text)]
