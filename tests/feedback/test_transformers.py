import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import Lambda
from torch import nn

import unfooled as uf


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(1, 8, 4, 4)
        self.token, self.scale = nn.Parameter(torch.randn(1, 1, 8)), nn.Parameter(torch.randn(8))
        self.pos_embedding = nn.Parameter(torch.randn(5, 8))
        self.block = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        tokens = torch.cat([self.token.expand(len(x), -1, -1), self.patches(x).flatten(2).mT], 1)
        return self.head(self.scale * self.block(tokens + self.pos_embedding)[:, 0])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("cross", [True, False])
def test_attention_sends_its_error_through_b(batch_first, cross):
    plain = nn.MultiheadAttention(8, 2, batch_first=batch_first).double()
    nn.init.normal_(plain.in_proj_bias)
    layer = uf.feedback.convert(copy.deepcopy(plain), "fa")
    x, other, error = torch.randn(3, 4, 4, 8, dtype=torch.float64).unbind()
    x, memory, mask = x.requires_grad_(), other.requires_grad_() if cross else x, torch.eye(4).bool()
    found = layer(x, memory, memory, attn_mask=mask)
    torch.testing.assert_close(found, plain(x, memory, memory, attn_mask=mask))

    def through(b, w, bias, x):
        return F.linear(x.detach(), w, bias) + F.linear(x - x.detach(), b)

    weights = zip(*(each.chunk(3) for each in (layer.feedback, layer.in_proj_weight, layer.in_proj_bias)), strict=True)
    projected = (through(*each, given) for each, given in zip(weights, (x, memory, memory), strict=True))
    q, k, v = (each.transpose(0, int(not batch_first)).unflatten(2, (2, 4)).transpose(1, 2) for each in projected)
    mixed = ((q @ k.mT / 2).masked_fill(mask, -torch.inf).softmax(3) @ v).transpose(1, 2).flatten(2)
    out = layer.out_proj
    expected = through(out.feedback, out.weight, out.bias, mixed).transpose(0, int(not batch_first))
    wanted = x, memory, *layer.parameters()
    torch.testing.assert_close(*(torch.autograd.grad(each, wanted, error) for each in (found[0], expected)))


@pytest.mark.parametrize("rule", uf.feedback.RULES)
def test_a_transformer_keeps_its_function_and_every_parameter_learns(rule, tmp_path):
    plain, x, y = Tiny(), torch.rand(6, 1, 8, 8), torch.arange(6) % 3
    net = uf.feedback.convert(copy.deepcopy(plain), rule)
    assert [name for name, _ in net.named_parameters()] == [name for name, _ in plain.named_parameters()]
    torch.testing.assert_close(net(x), plain(x))
    F.cross_entropy(net(x), y).backward()
    assert all(each.grad.any() for each in net.parameters())
    angles = uf.feedback.alignment(net, x, y).angles
    assert angles["block.self_attn"] > 10 > angles["head"]
    gradients = (torch.autograd.grad(each.eval()(x.requires_grad_()).square().sum(), x) for each in (net, plain))
    torch.testing.assert_close(*gradients)
    uf.save(net, tmp_path / "net")
    torch.testing.assert_close(uf.load(tmp_path / "net", model=Tiny()).state_dict(), net.state_dict())


def test_a_matrix_that_no_rule_would_reach_is_refused():
    net = Tiny()
    net.mixing = nn.Parameter(torch.randn(8, 8))
    with pytest.raises(uf.InputError, match="the network itself"):
        uf.feedback.convert(net)
    with pytest.raises(uf.InputError, match="inputs have one size"):
        uf.feedback.convert(nn.MultiheadAttention(8, 2, kdim=4))
    with pytest.raises(uf.InputError, match="batch_first"):
        uf.feedback.convert(nn.MultiheadAttention(8, 2), "dfa")
    bypassing = uf.feedback.convert(Lambda(lambda x, layer: F.linear(x.flatten(1), layer.weight), nn.Linear(16, 3)))
    with pytest.raises(uf.InputError, match=r"weights of parts\.0 without calling"):
        uf.feedback.alignment(bypassing, torch.rand(2, 1, 4, 4), [0, 1])
