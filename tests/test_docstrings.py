"""Every public function and class says what it takes and what it returns."""

import inspect
import re

import pytest
from api_reference import public_objects, signature_of

PUBLIC = dict(public_objects())


def section(text, title):
    found = re.search(rf"^{title}:\n((?:(?: +.*)?\n)*)", text + "\n", re.MULTILINE)
    return found[1] if found else ""


@pytest.mark.parametrize("name", PUBLIC)
def test_parameters_and_result_are_documented(name):
    value = PUBLIC[name]
    text, signature = inspect.getdoc(value) or "", signature_of(value)
    assert text
    assert not text.startswith(f"{name.rpartition('.')[2]}("), "that is the docstring that dataclasses make up"
    if signature is None:
        return
    titles = ("Args", "Attributes") if inspect.isclass(value) else ("Args",)
    documented = {each for t in titles for each in re.findall(r"^    \**(\w+):", section(text, t), re.MULTILINE)}
    assert set(signature.parameters) <= documented
    assert set(re.findall(r"^    \**(\w+):", section(text, "Args"), re.MULTILINE)) <= set(signature.parameters)
    if not inspect.isclass(value) and signature.return_annotation not in (None, "None"):
        assert section(text, "Returns") or section(text, "Yields")
    if inspect.isfunction(value) and "raise " in inspect.getsource(value):
        assert section(text, "Raises")
