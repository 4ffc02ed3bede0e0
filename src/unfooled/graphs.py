"""CUDA graphs. On a small network a GPU spends most of its time waiting for Python to start the next kernel."""

import gc
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")
KNOWN = ("unfooled.models.", "unfooled.defenses.", "unfooled.feedback.", "torch.nn.modules.")


def is_known(model: nn.Module) -> bool:
    """Whether `model` runs none of a user's code. Then Python keeps no state in it, and each image draws for itself."""
    return all(
        type(m).__module__.startswith(KNOWN)
        and "forward" not in vars(m)
        and not (m._forward_hooks or m._forward_pre_hooks or m._backward_hooks or m._backward_pre_hooks)
        for m in model.modules()
    )


class Replay:
    """Calls one function of CUDA tensors. From the third call with the same shapes, it repeats the recorded kernels.

    The function must do the same thing every time. Its result holds only until the next call. One that waits for the
    GPU, to read a value, can't be recorded, and is just called.
    """

    def __init__(self) -> None:
        self.graphs: dict[object, tuple[torch.cuda.CUDAGraph, list[Tensor], Any]] = {}
        self._calls, self._waits = Counter[object](), False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Replay, ()  # a graph belongs to the tensors that it was recorded on

    def __call__(self, function: Callable[..., T], *inputs: Tensor) -> T:
        shapes = tuple((each.shape, each.dtype) for each in inputs)
        self._calls[shapes] += 1
        if self._waits or self._calls[shapes] == 1:
            return function(*inputs)
        if self._calls[shapes] == 2:
            return self._watch(function, inputs)
        with torch.cuda.device(inputs[0].device):
            if shapes not in self.graphs:
                self.graphs[shapes] = self._record(function, [each.clone() for each in inputs])
            graph, places, result = self.graphs[shapes]
            for place, given in zip(places, inputs, strict=True):
                place.copy_(given)
            graph.replay()
        return result

    def _watch(self, function: Callable[..., T], inputs: tuple[Tensor, ...]) -> T:
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as heard:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = function(*inputs)
            finally:
                torch.cuda.set_sync_debug_mode(before)
        self._waits = any("called a synchronizing" in str(warning.message) for warning in heard)
        return result

    def _record(self, function: Callable[..., T], places: list[Tensor]) -> tuple[torch.cuda.CUDAGraph, list[Tensor], T]:
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        if not self.graphs:  # all of them share these, and so their memory
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        gc.disable()  # freeing an old graph would break the recording
        try:
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                return graph, places, function(*places)
        finally:
            if collecting:
                gc.enable()
