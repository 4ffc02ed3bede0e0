"""A model's failure is survived, but running out of memory and our own faults are never hidden."""

import pytest
import torch
from helpers import Lambda, labelled, small_cnn

import unfooled as uf
from unfooled.runtime.failures import model_may_fail
from unfooled.runtime.prediction import magnitude


def test_only_a_failure_of_the_model_is_caught():
    with model_may_fail() as failures:
        Lambda(lambda x: x["key"])({})
    assert [type(each) for each in failures] == [KeyError]
    with pytest.raises(AttributeError), model_may_fail():
        magnitude(None)
    with pytest.raises(RuntimeError, match="allocate"), model_may_fail():
        torch.empty(2**60, dtype=torch.uint8)


def test_a_backward_pass_that_runs_out_of_memory_is_not_called_a_missing_gradient():
    def forward(x, net):
        if x.requires_grad:
            x.register_hook(lambda _: torch.empty(2**60, dtype=torch.uint8))
        return net(x)

    net = small_cnn()
    with pytest.raises(RuntimeError, match="allocate"):
        uf.audit(Lambda(forward, net), *labelled(net), uf.Linf(0.01))
