"""Making the operations inside TorchScript visible, so that their activations can be softened like any others."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from unfooled.runtime.outputs import scores_of


class _Tape(TorchDispatchMode):
    """Records every ATen operation. The dispatcher sees those of TorchScript, and a `TorchFunctionMode` does not."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[tuple[Callable[..., Any], Any, Any, Any]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.operations.append((func, args, kwargs or {}, result))
        return result


def replayed(model: Callable[[Tensor], Any], x: Tensor) -> Tensor:
    """`model(x)`. If `x` needs a gradient, the model's operations are recorded and then run again from Python."""
    if not x.requires_grad:
        return model(x)
    unfused = torch.jit.optimized_execution(False)  # type: ignore[attr-defined]  # a fused kernel would hide them
    with torch._C.DisableTorchFunction(), unfused:
        given = x.clone()
        with _Tape() as tape:
            scores = scores_of(model(given), len(x))
    again = {id(given): x}  # the tape keeps each tensor alive, so no id is reused
    for function, *arguments, result in tape.operations:
        args, kwargs = tree_map_only(Tensor, lambda tensor: again.get(id(tensor), tensor), arguments)
        for old, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
            if isinstance(old, Tensor):
                again[id(old)] = new
    return again.get(id(scores), scores)
