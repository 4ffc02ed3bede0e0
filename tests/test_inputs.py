import pytest
import torch
import torch.nn.functional as F
from helpers import Lambda, labelled, small_cnn
from torch.utils.data import DataLoader, TensorDataset

import unfooled as uf

THREAT = uf.Linf(0.01)
ENTRIES = {
    "audit": lambda *args, **kwargs: uf.audit(*args, effort="quick", **kwargs).examples,
    "attack": lambda *args, **kwargs: uf.attacks.PGD(steps=8)(*args, **kwargs).examples,
}


@pytest.fixture(params=ENTRIES)
def entry(request):
    return ENTRIES[request.param]


def test_every_accepted_form_gives_the_same_examples(entry):
    net = small_cnn()
    x, y = (each.cpu() for each in labelled(net))
    pixels = (x * 255).to(torch.uint8)
    x = pixels / 255
    expected = entry(net, x, y, THREAT)
    forms = [
        (pixels, y.tolist()),
        (x.numpy(), y.numpy().astype("uint8")),
        (x.double(), y.float()[:, None]),
        (x.contiguous(memory_format=torch.channels_last).requires_grad_(), F.one_hot(y, 4)),
        (TensorDataset(x, y), None),
        (DataLoader(TensorDataset(pixels, y), batch_size=5), None),
    ]
    for images, labels in forms:
        assert torch.equal(entry(net, images, labels, threat=THREAT), expected)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_gradients_may_be_off(entry, context):
    net = small_cnn()
    x, y = labelled(net)
    expected = entry(net, x, y, THREAT)
    with context():
        assert torch.equal(entry(net, x.clone(), y.clone(), THREAT), expected)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, y: (4 * x - 2, y), "Normalize"),
        (lambda x, y: (255 * x, y), "Divide them by 255"),
        (lambda x, y: (x * torch.nan, y), "NaN"),
        (lambda x, y: (x.long(), y), "int64"),
        (lambda x, y: (x[:0], y[:0]), "no images"),
        (lambda x, y: (x[0], y[:1]), r"images\[None\]"),
        (lambda x, y: (x.permute(0, 2, 3, 1), y), "NHWC"),
        (lambda x, y: (x[:, :1], y), "failed on images of shape"),
        (lambda x, y: (x, y[:5]), "12 images but 5 labels"),
        (lambda x, y: (x, y + 4), "classes are 0 to 3"),
        (lambda x, y: (x, y - 4), "classes are 0 to 3"),
        (lambda x, y: (x, y + 0.5), "whole numbers"),
        (lambda x, y: (x, torch.rand(12, 4)), "one-hot"),
        (lambda x, y: (x, None), "missing"),
        (lambda x, y: (x, ["cat"] * 12), "numbers"),
    ],
)
def test_bad_input_is_refused_with_its_cause(entry, spoil, message):
    net = small_cnn()
    with pytest.raises(uf.InputError, match=message):
        entry(net, *spoil(*labelled(net)), THREAT)


@pytest.mark.parametrize(
    ("model", "threat", "message"),
    [
        (print, THREAT, "nn.Module"),
        (Lambda(lambda x: x.mean((1, 2, 3))), THREAT, "images, classes"),
        (Lambda(lambda x: (x, x)), THREAT, "tuple"),
        (None, 0.3, "uf.Linf"),
        (None, uf.Linf(), "radius"),
    ],
)
def test_bad_model_or_threat_is_refused(entry, model, threat, message):
    net = small_cnn()
    with pytest.raises(uf.InputError, match=message):
        entry(model or net, *labelled(net), threat)
