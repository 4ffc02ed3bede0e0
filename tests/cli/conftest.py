import sys

import pytest

from unfooled.cli import main


@pytest.fixture
def run(capsys, checkpoint, tmp_path, monkeypatch):
    """Run a command line in an empty folder; NET stands for a trained checkpoint."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # tests rewrite a model's file within a second

    def run(line):
        with pytest.raises(SystemExit) as ended:
            main([str(checkpoint) if word == "NET" else word for word in line.split()])
        return ended.value.code or 0, *capsys.readouterr()

    return run
