"""CUDA graphs. On a small network a GPU spends most of its time waiting for Python to start the next kernel."""

import gc
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from unfooled.runtime.failures import model_may_fail
from unfooled.runtime.reachable import reachable_modules
from unfooled.runtime.seeding import random_states, set_random_states

WATCHED, COMPARED = (2, 3), (4, 5)  # the calls with one set of shapes that are checked; the first only warms up
TOLERANCE = 0.02  # relative; some kernels add in a varying order, and half precision rounds coarsely
Graph = tuple[Callable[[], None], list[Tensor], Any]  # what replays it, its inputs and its result


class _Operations(TorchDispatchMode):
    """Lists each operation with its plain arguments, which a graph would keep for ever."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[object] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen += [func, *(each for each in tree_leaves((args, kwargs)) if isinstance(each, int | float))]
        return func(*args, **(kwargs or {}))


class CudaGraph:
    """Calls one function of CUDA tensors and, once that is shown to be safe, replays its recorded kernels instead.

    Two calls must run the same operations, without waiting for the GPU or changing the model's Python attributes. On
    the next two, a replay must give the function's own result. A function that fails either test is simply called, and
    so is one whose model has hooks, since a replay would skip them. A result holds only until the next call.

    Args:
        model: The module that the function runs. The function may change its buffers, and nothing else.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model, self.modules = model, reachable_modules(model)
        self.graphs: dict[object, Graph] = {}
        self._calls, self._operations = Counter[object](), dict[object, list[object]]()
        self.refused = any(m._forward_hooks or m._forward_pre_hooks or m._backward_hooks for m in self.modules)

    def __reduce__(self) -> tuple[type, tuple[nn.Module]]:
        return CudaGraph, (self.model,)  # a graph belongs to the tensors that it was recorded on

    def __call__[T](self, function: Callable[..., T], *inputs: Tensor) -> T:
        """`function(*inputs)`."""
        shapes = tuple((each.shape, each.dtype) for each in inputs)
        self._calls[shapes] += 1
        if self.refused or self._calls[shapes] == 1:
            return function(*inputs)
        if self._calls[shapes] in WATCHED:
            return self._watch(shapes, function, inputs)
        if self._calls[shapes] in COMPARED:
            return self._compare(shapes, function, inputs)
        return self._replay(shapes, inputs)

    def _attributes(self) -> list[object]:
        values = (value for module in self.modules for value in vars(module).values())
        return [len(v) if isinstance(v, list | dict) else v if isinstance(v, int | float) else None for v in values]

    def _watch[T](self, shapes: object, function: Callable[..., T], inputs: tuple[Tensor, ...]) -> T:
        before = self._attributes(), random_states(inputs[0].device)[:2]
        with self._waits() as waits, _Operations() as operations:
            result = function(*inputs)
        self.refused |= any("called a synchronizing" in str(warning.message) for warning in waits)
        self.refused |= before != (self._attributes(), random_states(inputs[0].device)[:2])
        self.refused |= operations.seen != self._operations.setdefault(shapes, operations.seen)
        return result

    def _compare[T](self, shapes: object, function: Callable[..., T], inputs: tuple[Tensor, ...]) -> T:
        device, buffers = inputs[0].device, [buffer for module in self.modules for buffer in module.buffers(False)]
        draws, saved = random_states(device), [buffer.clone() for buffer in buffers]

        def outcome(run: Callable[[], T]) -> tuple[T, list[Tensor]]:
            set_random_states(draws, device)
            for buffer, before in zip(buffers, saved, strict=True):
                buffer.data.copy_(before)
            result = run()
            floats = (t for t in tree_leaves(result) if t is not None and t.is_floating_point())
            return result, [each.detach().float().nan_to_num(0, 0, 0) for each in floats]

        with model_may_fail() as failures:
            if shapes not in self.graphs:
                self.graphs[shapes] = self._record(function, [each.clone() for each in inputs])
            _, replayed = outcome(partial(self._replay, shapes, inputs))
        result, expected = outcome(partial(function, *inputs))
        if failures:
            self.refused = True
        else:
            errors = torch.stack([(a - b).norm() for a, b in zip(replayed, expected, strict=True)])
            self.refused = not errors.norm() <= TOLERANCE * torch.stack([each.norm() for each in expected]).norm()
        return result

    def _replay(self, shapes: object, inputs: tuple[Tensor, ...]) -> Any:
        replay, places, result = self.graphs[shapes]
        for place, given in zip(places, inputs, strict=True):
            place.copy_(given)
        replay()
        return result

    @contextmanager
    def _waits(self) -> Iterator[list[warnings.WarningMessage]]:
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as heard:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield heard
            finally:
                torch.cuda.set_sync_debug_mode(before)

    def _record(self, function: Callable[..., Any], places: list[Tensor]) -> Graph:
        graph, collecting, on_device = torch.cuda.CUDAGraph(), gc.isenabled(), torch.cuda.device(places[0].device)
        if not self.graphs:  # all of them share these, and so their memory
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(places[0].device)
        gc.disable()  # freeing an old graph would break the recording
        try:
            with on_device, torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                return graph.replay, places, function(*places)
        finally:
            if collecting:
                gc.enable()
