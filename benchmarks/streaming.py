"""The peak memory of commands on many photographs, and the cost of refusing input that is too large.

python benchmarks/streaming.py memory      train and attack on 2,000 and on 20,000 photographs at 224 × 224
python benchmarks/streaming.py refusals    the exit status, time and memory of each

Every command runs under a cap of 2 GB beyond what PyTorch itself takes.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import zipfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import safetensors.torch
from common import hardware, header, row
from PIL import Image

import unfooled as uf

# The cap is on the data segment, and not the address space, since libraries reserve far more of that than they use.
PROGRAM = """
import atexit, re, resource, sys, torch
def kilobytes(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
resource.setrlimit(resource.RLIMIT_DATA, [1024 * kilobytes("VmData") + 2**31] * 2)
atexit.register(lambda: print(kilobytes("VmHWM")))
from unfooled.cli import main
main(sys.argv[1:])
"""


def run(line: str) -> tuple[int, float, float]:
    """A command's exit status, seconds, and peak memory in MB."""
    began = time.perf_counter()
    ended = subprocess.run([sys.executable, "-c", PROGRAM, *line.split()], capture_output=True, check=False)
    return ended.returncode, time.perf_counter() - began, int(ended.stdout.split()[-1]) / 1024


def memory() -> None:
    """The photographs are CIFAR-10's, enlarged. An epoch reads each of them."""
    train, counts = uf.data.load("cifar10").train, (2000, 20_000)
    for number, (pixels, label) in enumerate(zip(train.pixels[: counts[1]], train.labels.tolist(), strict=False)):
        for count in (count for count in counts if number < count):
            (folder := Path(f"photos{count}", str(label))).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.permute(1, 2, 0).numpy()).resize((256, 224), Image.BILINEAR).save(
                folder / f"{number}.jpg"
            )
    Path("net.py").write_text(
        "from torch import nn\ndef net():\n"
        "    return nn.Sequential(nn.Conv2d(3, 8, 16, 16), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 14 * 14, 10))"
    )
    header("command", "peak on 2,000, MB", "peak on 20,000, MB", "× memory")
    for line in (
        "train --model net.py:net --data photosN --size 224 --epochs 1 --batch-size 64 --out netN",
        "attack net.py:net --weights netN --data photosN --attack fgsm --eps 0.01",
    ):
        (few_status, _, few), (many_status, _, many) = (run(line.replace("N", str(count))) for count in counts)
        assert few_status == many_status == 0
        row(f"`{line.split()[0]}`", f"{few:.0f}", f"{many:.0f}", f"{many / few:.2f}")


def refusals() -> None:
    with zipfile.ZipFile("huge.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        with archive.open("y.npy", "w") as file:
            np.save(file, [0])
        with archive.open("x.npy", "w") as file:
            np.save(file, np.zeros((1, 25_000, 25_000), np.uint8))
    np.savez("empty.npz", x=np.zeros((0, 28, 28), np.uint8), y=np.zeros(0, int))
    uf.save(net := uf.models.build("resnet18", shape=(1, 28, 28), width=2), "net")
    wide = {"architecture": "resnet18", "settings": {"shape": [1, 60_000, 60_000], "width": 2}}
    safetensors.torch.save_file(net.state_dict(), "wide", {"unfooled": json.dumps(wide)})
    Path("cut").mkdir(), Path("cut/report.json").write_text('{"format_version": 1, "clean_acc')
    lines = {
        "an `.npz` with one image of 25,000 × 25,000": "audit net --data huge.npz --eps 0.1",
        "an `.npz` with no rows": "audit net --data empty.npz --eps 0.1",
        "a checkpoint with a side of 60,000": "audit wide --data huge.npz --eps 0.1",
        "`--width 20000`": "train --data mnist-5k --width 20000 --out new",
        "`--eps 1e39`": "audit net --data mnist-5k --norm l2 --eps 1e39",
        "a cut-off `report.json`": "compare cut cut",
    }
    header("input", "exit status", "seconds", "peak, MB")
    for name, line in lines.items():
        status, seconds, peak = run(line)
        row(name, status, f"{seconds:.1f}", f"{peak:.0f}")


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("part", choices=["memory", "refusals"])
    part = {"memory": memory, "refusals": refusals}[options.parse_args().part]
    print(hardware("cpu"), end="\n\n")
    with tempfile.TemporaryDirectory() as place, chdir(place):
        part()
