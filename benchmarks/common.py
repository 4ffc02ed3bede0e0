"""What the benchmarks share: the reference models, and measuring one run."""

import argparse
import ctypes
import gc
import os
import platform
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

MODELS = ("mnist_cnn_a_adv", "cifar_cnn_a_mix", "cifar_resnet2b", "mnist_trades_smallcnn", "cifar_resnet20")


def parser(description: str | None, more_models: tuple[str, ...] = ()) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    reference = os.environ.get("UNFOOLED_REFERENCE")
    options.add_argument("--reference", type=Path, default=reference, required=not reference, help="the models' folder")
    options.add_argument("--device", default="cpu")
    options.add_argument("--models", nargs="+", default=MODELS, choices=MODELS + more_models)
    return options


def reference_case(folder: Path, name: str, count: int, device: str = "cpu") -> tuple[nn.Module, Tensor, Tensor]:
    """A reference model, and the first `count` test images with their labels."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    reference = import_module("reference_models")
    images, labels = reference.test_set(name.split("_")[0], os.environ["UNFOOLED_DATA"])
    return reference.load(name).to(device), images[:count].to(device, copy=True), labels[:count].to(device)


def hardware(device: str) -> str:
    if device != "cpu":
        return f"{torch.cuda.get_device_name(device)}, PyTorch {torch.__version__}"
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{name[1] if name else platform.machine()}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}"


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*names: str) -> None:
    row(*names)
    row(*["---"] * len(names))


class Counted(nn.Module):
    """Counts a rival's passes, in images."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.passes = model, 0
        self.eval()

    def _count(self, gradient: Tensor) -> None:
        self.passes += len(gradient)

    def forward(self, x: Tensor) -> Tensor:
        scores = self.model(x)
        self.passes += len(x)
        if scores.requires_grad:
            scores.register_hook(self._count)
        return scores


@dataclass
class Measured:
    result: Any
    seconds: float
    megabytes: float  # the peak, above what was in use before


def _resident(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak_gigabytes() -> float:
    """The most memory that the whole process has held, since `measure` last began."""
    return _resident("VmHWM") / 1024


def clock(device: str) -> Callable[[], float]:
    """With one thread on a CPU, it is the process's own time, so that other work on the machine counts for little."""
    return time.process_time if device == "cpu" and torch.get_num_threads() == 1 else time.perf_counter


def measure(run: Callable[[], Any], device: str, *, at_least: float = 0.0) -> Measured:
    """Time `run`. A run shorter than `at_least` seconds is repeated for that long, and its best time counts."""
    gc.collect(0)
    if device == "cpu":
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = _resident("VmRSS")
    else:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated() / 2**20
    times: list[float] = []
    while not times or sum(times) < at_least:
        began = clock(device)()
        result = run()
        if device != "cpu":
            torch.cuda.synchronize()
        times.append(clock(device)() - began)
    peak = _resident("VmHWM") if device == "cpu" else torch.cuda.max_memory_allocated() / 2**20
    return Measured(result, min(times), peak - before)
