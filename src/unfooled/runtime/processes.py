"""The processes that share a run under `torchrun`. A process that works alone is a group of one."""

import atexit
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from unfooled.errors import InputError


class ProcessGroup:
    """Every process must make the same calls, in the same order. Only the main one writes files and prints.

    Args:
        distributed: Join the other processes under `torchrun`, if there are any.
    """

    def __init__(self, distributed: bool = False) -> None:
        self.rank, self.size = 0, 1
        if distributed and not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            # PyTorch's optimisers import this module, whose default arguments would then hold on to the group. Its
            # threads would outlive Python, and one that still had a tensor to release would abort the process.
            import_module("torch.distributed.nn")
            # One process may wait for hours while another attacks a hard shard.
            backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
            dist.init_process_group(backend, timeout=timedelta(days=7))
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        if distributed and dist.is_initialized():
            self.rank, self.size = dist.get_rank(), dist.get_world_size()

    @property
    def is_main(self) -> bool:
        """Whether this is the process of rank 0."""
        return self.rank == 0

    def broadcast[T](self, value: T) -> T:
        """The main process's `value`."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def on_main[T](self, work: Callable[[], T]) -> T:
        """Let the main process do `work`. All get its result, or its error."""
        outcome: Any = None
        if self.is_main:
            try:
                outcome = work()
            except (InputError, OSError) as error:
                outcome = error
        if isinstance(outcome := self.broadcast(outcome), Exception):
            raise outcome
        return outcome

    def gather[T](self, value: T) -> list[T]:
        """Everyone's `value`, by rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def average(self, tensors: Sequence[Tensor], weight: float) -> None:
        """Replace each tensor by its mean over the processes, whose `weight`s add up to 1."""
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors]).mul_(weight)
        dist.all_reduce(flat)
        for tensor, mean in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(mean.view(tensor.shape))
