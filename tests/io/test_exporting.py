import pytest
import safetensors.torch
import torch
from helpers import labelled, small_cnn

import unfooled as uf


@pytest.mark.parametrize("name", ["net.pt", "net.safetensors"])
@pytest.mark.parametrize(
    "wrap", [lambda net: net, uf.models.Prepared, lambda net: uf.feedback.convert(net, "fa"), torch.compile]
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_users_own_class_loads_a_state_dict_as_it_is(wrap, name, tmp_path):
    x, other = labelled(small_cnn())[0], small_cnn(seed=1)
    uf.export(wrap(small_cnn()), path := tmp_path / name)
    other.load_state_dict(torch.load(path) if name.endswith("pt") else safetensors.torch.load_file(path))
    assert torch.equal(other(x), small_cnn()(x))


@pytest.mark.parametrize(
    ("wrap", "name", "message"),
    [
        (uf.defenses.MedianFilter, "net.pt", "can't hold the defence MedianFilter"),
        (uf.models.Prepared, "net.onnx", "Give shape="),
        (uf.models.Prepared, "net.h5", "must end in .onnx"),
    ],
)
def test_a_refusal_leaves_an_earlier_file_alone(wrap, name, message, tmp_path):
    (tmp_path / name).write_text("earlier")
    with pytest.raises(uf.InputError, match=message):
        uf.export(wrap(small_cnn()), tmp_path / name)
    assert (tmp_path / name).read_text() == "earlier"
