"""Kill training and auditing at random moments, and check that each resumes to the result of an unbroken run.

python benchmarks/kills.py --kills 20
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

import unfooled as uf

COMMANDS = {
    "train": "train --data mnist-5k --width 4 --eps 0.1 --objective free --epochs 2 --out {}/net.safetensors",
    "audit": "audit train/net.safetensors --data digits.npz --eps 0.1 --effort quick --no-curve --out {}",
}


def content(path: Path) -> object:
    """Fail if the file can't be read, and return what of it must not depend on a kill."""
    match path.suffix:
        case ".json":
            return json.loads(path.read_bytes()) | {"seconds": 0}
        case ".html":
            return path.read_text("utf-8").index("</html>") > 0
        case ".progress":
            torch.load(path, weights_only=True)
        case ".safetensors":
            safetensors.torch.load(path.read_bytes())
    return path.read_bytes()


def contents(folder: Path) -> dict[Path, object]:
    return {path.relative_to(folder): content(path) for path in folder.rglob("*") if path.is_file()}


def start(kind: str, name: str, root: Path) -> subprocess.Popen:
    """Run a command until it has written its first file; before that, a kill would test nothing."""
    command = [sys.executable, "-m", "unfooled", *COMMANDS[kind].format(name).split()]
    process = subprocess.Popen(command, cwd=root, stdout=subprocess.DEVNULL)
    while process.poll() is None and not any((root / name).glob("*")):
        time.sleep(0.005)
    return process


def trial(kind: str, kills: int, root: Path, chance: random.Random) -> int:
    """The number of runs, of `kills` killed ones, that ended as the unbroken one did."""
    process, began = start(kind, kind, root), time.monotonic()
    assert process.wait() == 0
    length, expected, same, killed = time.monotonic() - began, contents(root / kind), 0, 0
    while killed < kills:
        name = f"{kind}-{chance.getrandbits(32)}"
        process = start(kind, name, root)
        time.sleep(chance.uniform(0, length))
        process.kill()
        if process.wait() == 0 or (kind == "train" and not any((root / name).glob("*progress*"))):
            continue  # it had finished
        contents(root / name)
        killed += 1
        same += start(kind, name, root).wait() == 0 and contents(root / name) == expected
    return same


def prepare(root: Path) -> None:
    digits = uf.data.load("mnist-5k").train
    np.savez(root / "digits.npz", images=digits.pixels, labels=digits.labels)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--kills", type=int, default=20)
    each = options.parse_args().kills // len(COMMANDS)
    with tempfile.TemporaryDirectory() as folder:
        prepare(root := Path(folder))
        for kind in COMMANDS:
            print(
                f"{kind}: {trial(kind, each, root, random.Random(0))} of {each} killed runs resumed to the same files"
            )


if __name__ == "__main__":
    main()
