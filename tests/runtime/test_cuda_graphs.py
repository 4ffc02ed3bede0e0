import copy
import random

import pytest
import torch
from helpers import DEVICE, Lambda, TracedGraph
from torch import nn

import unfooled as uf
from unfooled.runtime.cuda_graphs import CudaGraph
from unfooled.runtime.model_info import ModelInfo
from unfooled.runtime.runner import Runner
from unfooled.runtime.seeding import seeded
from unfooled.runtime.view import View

on_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (self.calls > 20)


def hooked():
    layer = nn.Tanh()
    layer.register_forward_hook(lambda *_: None)
    return layer


def late_change():
    """Its factor lives where no watch looks, and changes only after the recording."""
    factors = iter([1.0] * 5 + [2.0] * 50)
    return Lambda(lambda x: x * next(factors))


@pytest.mark.parametrize("kind", [TracedGraph, pytest.param(CudaGraph, marks=on_a_gpu)])
@pytest.mark.parametrize(
    ("build", "replayed"),
    [
        (lambda: Lambda(torch.cos), True),
        (lambda: Lambda(lambda x: x + torch.randn_like(x)), True),
        (lambda: Lambda(lambda x: x * float(x.sum())), False),
        (lambda: Lambda(lambda x: x * random.random()), False),
        (Counting, False),
        (hooked, False),
        (late_change, False),
    ],
)
def test_only_what_gives_the_eager_result_is_replayed(kind, build, replayed):
    model, device = build(), "cuda" if kind is CudaGraph else "cpu"
    graph = kind(model)
    for x in torch.rand(8, 3, device=device):
        graph(model.forward, x)
    assert (not graph.refused and bool(graph.graphs)) == replayed
    with seeded(0, x.device):
        found = graph(model.forward, x).clone()
    with seeded(0, x.device):
        assert torch.equal(found, model(x))


def test_padding_leaves_few_batch_sizes_and_the_same_gradients():
    sizes, net = set(), uf.models.build("cnn", width=2).double().to(DEVICE).eval()
    x = torch.rand(40, 1, 28, 28, dtype=torch.float64, device=DEVICE)
    padded = View(
        lambda images: sizes.add(len(images)) or net(images), ModelInfo(batch_independent=True), Runner(64, pads=True)
    )
    for count in range(40, 0, -1):
        found, expected = (view.gradient(x[:count], torch.square) for view in (padded, View.of(net, x)))
        assert all(map(torch.allclose, found, expected, strict=True))
    assert sizes == {40, 20, 10, 5, 2}


@on_a_gpu
@pytest.mark.parametrize(
    ("model", "rule", "objective"),
    [
        ("resnet18", "fa", None),
        ("cnn", "dfa", uf.training.TRADES(uf.Linf(0.1), steps=2)),
        ("attention", None, uf.training.PGDTraining(uf.Linf(0.1), steps=2)),
    ],
)
def test_replayed_training_gives_the_same_weights(model, rule, objective, digits, monkeypatch):
    def trained():
        net = uf.models.build(model, seed=0, shape=digits.shape, **({} if model == "attention" else {"width": 4}))
        net = (uf.feedback.convert(net, rule) if rule else net).double()
        uf.train(net, digits, objective, steps=12, ramp=0, mixed_precision=False, device="cuda")
        return net.state_dict()

    replays = []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    found = trained()
    assert len(replays) >= 4
    monkeypatch.setattr(CudaGraph, "__call__", lambda _, function, *inputs: function(*inputs))
    torch.testing.assert_close(found, trained())


@on_a_gpu
def test_a_replayed_vote_makes_the_same_copies(checkpoint, digits):
    vote = uf.defenses.KernelVote(uf.load(checkpoint).double().cuda(), digits.train.pixels, digits.train.labels)
    for x in digits.test[:12].images.double().cuda().split(3):
        draws = vote.draw(x)
        torch.testing.assert_close(vote.copies(x, draws), copy.deepcopy(vote).copies(x, draws))
    assert vote._matcher.graph.graphs
