import itertools
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from unfooled.runtime.files import finish_replacing, replaced_together
from unfooled.runtime.storage import collected, selected

NAMES = ["record", "examples", "pictures"]


def write(folder, text, names):
    with replaced_together(folder, NAMES) as staging:
        for name in names:
            (staging / name).write_text(text)


@pytest.mark.parametrize("moves", range(9))
def test_wherever_a_replacement_dies_the_record_stands_beside_its_own_files_alone(tmp_path, monkeypatch, moves):
    def visible():
        return {path.name: path.read_text() for path in tmp_path.glob("[!.]*")}

    write(tmp_path, "old", NAMES)
    sets, count, move = (visible(), dict.fromkeys(NAMES[:2], "new")), itertools.count(), Path.replace

    def dying(*paths):
        if next(count) == moves:
            raise KeyboardInterrupt
        return move(*paths)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", dying), patch.setattr(Path, "rename", dying)
        with pytest.raises(KeyboardInterrupt):
            write(tmp_path, "new", NAMES[:2]), dying(tmp_path / "record", tmp_path / "record")
    assert visible() in sets or "record" not in visible()
    finish_replacing(tmp_path)
    assert visible() in sets
    assert len(list(tmp_path.iterdir())) == len(visible())


SLICES = st.builds(
    slice, st.none() | st.integers(-12, 12), st.none() | st.integers(-12, 12), st.sampled_from([None, 2])
)


@given(SLICES | st.lists(st.integers(-10, 9), min_size=1).map(torch.tensor), SLICES)
def test_rows_on_disk_are_indexed_as_a_tensor_is(first, second):
    tensor = torch.arange(60).view(10, 2, 3)
    shelf = collected(tensor.split(3), None, in_memory=100)
    assert not isinstance(shelf, torch.Tensor)
    assert torch.equal(shelf[first], tensor[first])
    assert torch.equal(selected(selected(shelf, first), second)[:], tensor[first][second])
