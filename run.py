"""Set up a virtual environment beside this file, if it is not there yet, and run something in it.

python run.py demo     or any other unfooled command
python run.py test     the tests, on up to four cores; further arguments go to pytest
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
WORKERS = "-n", str(min(os.cpu_count() or 1, 4)), "--dist", "worksteal"


def set_up(extras: str) -> None:
    wanted = (ROOT / "pyproject.toml").read_bytes()
    stamp = ENVIRONMENT / f"installed{extras}"
    if stamp.exists() and stamp.read_bytes() == wanted:
        return
    print(f"Installing into {ENVIRONMENT}. This takes a few minutes, once.", flush=True)
    venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    if subprocess.call([PYTHON, "-m", "pip", "install", "-q", "-e", f".{extras}"], cwd=ROOT):
        sys.exit("The installation failed: see pip's message above.")
    stamp.write_bytes(wanted)


if __name__ == "__main__":
    if sys.argv[1:2] == ["test"]:
        set_up("[dev]")
        one_thread = {**os.environ, "OMP_NUM_THREADS": "1"}  # for each worker, since they share the cores
        sys.exit(subprocess.call([PYTHON, "-m", "pytest", *WORKERS, *sys.argv[2:]], cwd=ROOT, env=one_thread))
    set_up("")
    sys.exit(subprocess.call([PYTHON, "-m", "unfooled", *sys.argv[1:]]))
