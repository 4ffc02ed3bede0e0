"""Write api.md, beside this file, from the docstrings of the public names: `python docs/api_reference.py`."""

import inspect
import re
from functools import cached_property
from importlib import import_module
from pathlib import Path

from pydantic import BaseModel

PAGE = Path(__file__).with_name("api.md")
MODULES = [
    "unfooled",
    *(f"unfooled.{name}" for name in ("threats", "evaluation", "attacks", "attacks.natural", "defenses", "training")),
    *(f"unfooled.{name}" for name in ("feedback", "models", "data", "reporting", "studies")),
]
INTRODUCTION = """# API reference

This page lists every public function and class. It is generated from their docstrings, which `help()` shows too, by
`python docs/api_reference.py`. The other pages write `import unfooled as uf`.
"""


def signature_of(value):
    """The parameters that a caller gives, or None for a property or an error."""
    if isinstance(value, property | cached_property) or (inspect.isclass(value) and issubclass(value, Exception)):
        return None
    if inspect.isclass(value) and issubclass(value, BaseModel):
        return inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in value.model_fields]
        )
    ours = not inspect.isclass(value) or getattr(value.__init__, "__module__", None) != "torch.nn.modules.module"
    signature = inspect.signature(value) if ours else inspect.Signature()
    return signature.replace(parameters=[each for name, each in signature.parameters.items() if name != "self"])


def members(kind):
    """A class's own public methods and properties. An override with no list of parameters is left out."""
    for name, member in vars(kind).items():
        member = getattr(kind, name) if isinstance(member, classmethod | staticmethod) else member
        shown = inspect.isroutine(member) or isinstance(member, property | cached_property)
        overrides = any(hasattr(base, name) for base in kind.__bases__)
        private = name.startswith(("_", "model_post_init")) and name != "__call__"
        if shown and not private and (not overrides or re.search(r"(Args|Returns):", member.__doc__ or "")):
            yield name, member


def public_objects():
    """Each public function, class and method once, under the first name that leads to it."""
    seen = set()
    for module in map(import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            if (inspect.isclass(value) or inspect.isroutine(value)) and value not in seen:
                seen.add(value)
                yield f"{module.__name__}.{name}", value
                for member_name, member in members(value) if inspect.isclass(value) else ():
                    yield f"{module.__name__}.{name}.{member_name}", member


def call_form(name, value):
    if (signature := signature_of(value)) is None or (inspect.isclass(value) and issubclass(value, BaseModel)):
        return name
    parameters = []
    for each in signature.parameters.values():
        lengthy = each.default is not each.empty and (len(repr(each.default)) > 40 or "<" in repr(each.default))
        parameters.append(each.replace(annotation=each.empty, default=... if lengthy else each.default))
    return name + str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def markdown(docstring):
    """A Google-style docstring, with its sections as lists."""
    lines, listing = [], False
    for line in docstring.splitlines():
        if re.fullmatch(r"(Args|Attributes|Returns|Yields|Raises):", line):
            lines += [f"*{line.replace('Args', 'Parameters')}*", ""]
            listing = not line.startswith(("Returns", "Yields"))
        elif listing and (entry := re.fullmatch(r"    (\**\w+): (.*)", line)):
            lines.append(f"- `{entry[1]}`: {entry[2]}")
        else:
            lines.append("  " + line.strip() if listing and line.startswith(" ") else line.strip())
    return "\n".join(lines)


def page():
    parts, module, owner = [INTRODUCTION], None, "?"
    for name, value in public_objects():
        if name.startswith(f"{owner}."):
            level, short = "####", name.removeprefix(f"{module}.")
        else:
            level, owner, (home, _, short) = "###", name, name.rpartition(".")
            if home != module:
                parts.append(f"## {(module := home)}\n")
        parts.append(f"{level} {short}\n\n`{call_form(short, value)}`\n\n{markdown(inspect.getdoc(value) or '')}\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
