"""Print the lowest version that pyproject.toml allows of each light dependency, as requirements for pip."""

import tomllib
from pathlib import Path

HEAVY = ("torch", "timm", "onnx", "transformers")

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
extras = [each for name, group in project["optional-dependencies"].items() if name != "dev" for each in group]
for requirement in [*project["dependencies"], *extras]:
    if not requirement.startswith(HEAVY):
        print(requirement.replace(">=", "=="))
