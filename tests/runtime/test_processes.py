"""The same commands on two processes."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import unfooled as uf


@pytest.fixture
def run(tmp_path):
    def run(processes, line):
        launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", str(processes)]
        command = [
            sys.executable,
            *(launcher if processes > 1 else []),
            "-m",
            "unfooled",
            *line.split(),
            "--device",
            "cpu",
        ]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_an_audit_gives_exactly_the_results_of_one_process(run, tmp_path, checkpoint, digits):
    np.savez(tmp_path / "digits.npz", images=digits.train.pixels[:2300], labels=digits.train.labels[:2300])
    line = f"audit {checkpoint} --data digits.npz --eps 0.08 --effort quick --no-curve --out"
    outputs = [run(processes, f"{line} {processes}") for processes in (1, 2)]
    one, two = (uf.Report.load(tmp_path / name) for name in "12")
    assert one.model_dump(exclude={"seconds"}) == two.model_dump(exclude={"seconds"})
    assert torch.equal(one.examples, two.examples)
    assert [output.count("Robust accuracy") for output in outputs] == [1, 1]


def test_training_reaches_the_accuracy_of_one_process(run, tmp_path, checkpoint, digits):
    output = run(2, "train --data mnist-5k --width 8 --epochs 4 --learning-rate 0.005 --out net")
    one, two = (uf.training.accuracy(uf.load(path), digits.test) for path in (checkpoint, tmp_path / "net"))
    assert two == pytest.approx(one, abs=0.015)
    assert output.count("Epoch") == 4
    assert [path.name for path in tmp_path.iterdir()] == ["net"]


LISTS_THREADS_AT_EXIT = """
import atexit, pathlib, torch
from unfooled.runtime.processes import ProcessGroup

def tell(moment):
    print(moment, any("gloo" in path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")))

atexit.register(tell, "at exit")
group = ProcessGroup(distributed=True)
torch.optim.AdamW(torch.nn.Linear(1, 1).parameters())
tell("at work")
group.gather(0)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' names from /proc")
def test_no_thread_of_the_group_outlives_python(tmp_path):
    (script := tmp_path / "script.py").write_text(LISTS_THREADS_AT_EXIT)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", script]
    output = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stdout
    assert (output.count("True"), output.count("False")) == (2, 2), output
