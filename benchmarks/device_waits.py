"""Count, on a CPU, how often a run would wait for a GPU, and how often it calls the model.

python benchmarks/device_waits.py
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from traceback import extract_stack
from unittest.mock import patch

import torch
from common import header, parser, reference_case, row
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import unfooled as uf

# These read a value on the host, or make a tensor whose size depends on values.
WAITING = {"_local_scalar_dense", "is_nonzero", "equal", "allclose", "nonzero", "masked_select", "bincount"}
WAITING |= {"_unique2", "unique_dim", "unique_consecutive", "isin", "repeat_interleave"}
ON_THE_HOST = {"random_states", "raw", "sorted_rows"}  # random states live there, and a GPU sorts by itself


@dataclass
class Counts:
    calls: int = 0
    waits: int = 0
    operations: int = 0


class _Counting(TorchDispatchMode):
    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        masks = name in ("index", "index_put", "index_put_") and any(
            getattr(i, "dtype", 0) == torch.bool for i in args[1]
        )
        self.counts.waits += name in WAITING or masks
        self.counts.operations += 1
        return func(*args, **(kwargs or {}))


def count_waits(run: Callable[[nn.Module], object], model: nn.Module) -> Counts:
    """`tolist` and `numpy` count too. They dispatch nothing on a CPU, but from a GPU they are copies."""
    counts, model = Counts(), copy.deepcopy(model)

    def counted(method):
        def copy_to_host(*arguments):
            counts.waits += extract_stack(limit=2)[0].name not in ON_THE_HOST
            return method(*arguments)

        return copy_to_host

    model.register_forward_pre_hook(lambda *_: setattr(counts, "calls", counts.calls + 1))
    with patch.multiple(Tensor, tolist=counted(Tensor.tolist), numpy=counted(Tensor.numpy)), _Counting(counts):
        run(model)
    return counts


def main() -> None:
    args = parser(__doc__).parse_args()
    header("what", *(f"{count} images: calls, waits for each" for count in (16, 1000)))
    runs = {name: uf.attacks.ATTACKS[name]() for name in ("fgsm", "bim", "pgd", "apgd", "deepfool", "fab", "fmn")}
    runs |= {"apgd-t": uf.attacks.APGDT(classes=2), "carlini-wagner": uf.attacks.CarliniWagner(100), "audit": uf.audit}
    for name, run in runs.items():
        cells = []
        for count in 16, 1000:
            model, x, y = reference_case(Path(args.reference), "cifar_resnet2b", count)
            threat = uf.L2(None if getattr(run, "smallest", False) else 0.25)
            counts = count_waits(lambda model, run=run, inputs=(x, y, threat): run(model, *inputs), model)
            cells.append(f"{counts.calls}, {counts.waits / counts.calls:.2f}")
        row(name, *cells)


if __name__ == "__main__":
    main()
