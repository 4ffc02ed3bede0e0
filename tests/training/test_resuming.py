import dataclasses
import itertools

import pytest
import torch
from torch import nn

import unfooled as uf
from unfooled.training import resuming
from unfooled.training.trainer import Trainer


@pytest.fixture
def run(digits, tmp_path, monkeypatch):
    """Train, and if `stop` is given, be interrupted after so many steps."""
    data = dataclasses.replace(digits, train=digits.train[:160], validation=digits.validation[:20])
    advance = Trainer.advance
    monkeypatch.setattr(resuming, "SAVE_INTERVAL", 0)

    def run(out, stop=None, **changes):
        steps = itertools.count()

        def counted(trainer):
            if next(steps) == stop:
                raise KeyboardInterrupt
            advance(trainer)

        monkeypatch.setattr(Trainer, "advance", counted)
        net = uf.feedback.convert(uf.models.build("resnet18", shape=data.shape, width=2), "sign")
        settings = {"epochs": 2, "batch_size": 14, "out": tmp_path / out} | changes
        history = uf.train(net, data, uf.training.FreeTraining(uf.Linf(0.05), replays=2), **settings)
        return net, [dataclasses.replace(epoch, seconds=0) for epoch in history.epochs], history.alignments, next(steps)

    return run


@pytest.mark.filterwarnings("ignore::unfooled.training.CollapseWarning")
@pytest.mark.parametrize(("stop", "kept"), [(3, 0), (10, 8), (12, 12), (20, 16)])
def test_it_resumes_to_the_same_weights_and_history(run, tmp_path, stop, kept):
    unbroken, *history, steps = run("unbroken")
    with pytest.raises(KeyboardInterrupt):
        run("broken", stop)
    resumed, *again, more = run("broken")
    assert (again, more) == (history, steps - kept)
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    assert (tmp_path / "broken").read_bytes() == (tmp_path / "unbroken").read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["broken", "unbroken"]


def test_another_run_is_refused_and_not_mixed_in(run):
    with pytest.raises(KeyboardInterrupt):
        run("net", 1)
    with pytest.raises(uf.InputError, match="another learning rate and seed"):
        run("net", learning_rate=0.1, seed=1)


def test_damaged_progress_is_refused(run, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run("net", 9)
    content = (path := tmp_path / "net.progress").read_bytes()
    for start in range(0, len(content) - 4096, len(content) // 7):
        path.write_bytes(content[:start] + bytes(4096) + content[start + 4096 :])
        with pytest.raises(uf.InputError, match=r"net.progress is damaged.*--overwrite"):
            run("net")


@pytest.mark.parametrize(
    "wrap", [uf.models.Prepared, lambda net, *both: nn.Sequential(uf.models.Normalize(*both), net)]
)
def test_another_normalisation_is_refused(digits, tmp_path, wrap):
    def train(mean):
        net = wrap(nn.Sequential(nn.Flatten(), nn.Linear(784, 10)), [mean], [1])
        uf.train(net, digits, epochs=2, out=tmp_path / "net", on_epoch=lambda _: 1 / 0)

    with pytest.raises(ZeroDivisionError):
        train(0.1)
    with pytest.raises(uf.InputError, match="normalisation"):
        train(0.5)
