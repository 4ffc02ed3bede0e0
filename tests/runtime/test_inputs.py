import pytest
import torch
import torch.nn.functional as F
from helpers import Lambda, labelled, small_cnn, snapshot
from torch.utils.data import DataLoader, StackDataset, TensorDataset

import unfooled as uf
from unfooled.runtime.inputs import gathered
from unfooled.runtime.storage import DiskTensor

THREAT = uf.Linf(0.01)
ENTRIES = {
    "audit": lambda *args, **kwargs: uf.audit(*args, effort="quick", **kwargs).examples,
    "attack": lambda *args, **kwargs: uf.attacks.PGD(steps=8)(*args, **kwargs).examples,
}


@pytest.fixture(params=ENTRIES)
def entry(request):
    return ENTRIES[request.param]


def test_every_accepted_form_gives_the_same_examples(entry):
    net = small_cnn()
    x, y = (each.cpu() for each in labelled(net))
    pixels = (x * 255).to(torch.uint8)
    x = pixels / 255
    expected = entry(net, x, y, THREAT)
    forms = [
        (pixels, y.tolist()),
        (x.numpy(), y.numpy().astype("uint8")),
        (x.double(), y.float()[:, None]),
        (x.contiguous(memory_format=torch.channels_last).requires_grad_(), F.one_hot(y, 4)),
        (TensorDataset(x, y), None),
        (DataLoader(TensorDataset(pixels, y), batch_size=5), None),
    ]
    for images, labels in forms:
        assert torch.equal(entry(net, images, labels, threat=THREAT), expected)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_gradients_may_be_off(entry, context):
    net = small_cnn()
    x, y = labelled(net)
    expected = entry(net, x, y, THREAT)
    with context():
        assert torch.equal(entry(net, x.clone(), y.clone(), THREAT), expected)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, y: (4 * x - 2, y), "Normalize"),
        (lambda x, y: (255 * x, y), "Divide them by 255"),
        (lambda x, y: (x * torch.nan, y), "NaN"),
        (lambda x, y: (x.long(), y), "int64"),
        (lambda x, y: (x[:0], y[:0]), "no images"),
        (lambda x, y: (x[0], y[:1]), r"images\[None\]"),
        (lambda x, y: (x.permute(0, 2, 3, 1), y), "NHWC"),
        (lambda x, y: (x[:, :1], y), "failed on images of shape"),
        (lambda x, y: (x, y[:5]), "12 images but 5 labels"),
        (lambda x, y: (x, y + 4), "classes are 0 to 3"),
        (lambda x, y: (x, y - 4), "classes are 0 to 3"),
        (lambda x, y: (x, y + 0.5), "whole numbers"),
        (lambda x, y: (x, torch.rand(12, 4)), "one-hot"),
        (lambda x, y: (x, None), "missing"),
        (lambda x, y: (x, ["cat"] * 12), "numbers"),
    ],
)
def test_bad_input_is_refused_with_its_cause(entry, spoil, message):
    net = small_cnn()
    with pytest.raises(uf.InputError, match=message):
        entry(net, *spoil(*labelled(net)), THREAT)


@pytest.mark.parametrize(
    ("model", "threat", "message"),
    [
        (3, THREAT, "nn.Module"),
        (Lambda(lambda x: x.mean(1)), THREAT, "images, classes"),
        (Lambda(lambda x: (x, x)), THREAT, "tuple"),
        (None, 0.3, "uf.Linf"),
        (None, [uf.Linf(), uf.L2(1)], "radius"),
    ],
)
def test_bad_model_or_threat_is_refused(entry, model, threat, message):
    net = small_cnn()
    with pytest.raises(uf.InputError, match=message):
        entry(model or net, *labelled(net), threat)


def test_samples_are_pairs_or_dicts_and_a_third_value_is_never_taken_for_the_label(entry):
    net = small_cnn()
    x, y = (each.cpu() for each in labelled(net))
    with pytest.raises(uf.InputError, match="not 3 values"):
        entry(net, TensorDataset(x, 0 * y, y), threat=THREAT)
    dicts = StackDataset(pixel_values=x, camera=0 * y, labels=y)
    for images in dicts, DataLoader(dicts, 5):
        assert torch.equal(entry(net, images, threat=THREAT), entry(net, x, y, THREAT))
    with pytest.raises(uf.InputError, match="It has: photo, label"):
        entry(net, StackDataset(photo=x, label=y), threat=THREAT)


@pytest.mark.parametrize("off", [-1e4, -1e9, -torch.inf])
@pytest.mark.parametrize("kept", [2, 4])
def test_classes_that_are_masked_off_change_nothing(off, kept):
    sliced = Lambda(lambda x, net: net(x)[:, :kept], net := small_cnn(6))
    masked = Lambda(lambda x, net: net(x).index_fill(1, torch.arange(kept, 6, device=x.device), off), net)
    x, y = labelled(sliced, 50)
    for attack in uf.attacks.PGD(), uf.attacks.APGD(loss="dlr"):
        assert torch.equal(*(attack(model, x, y, THREAT).success for model in (masked, sliced)))
    report = uf.audit(masked, x, y, THREAT, effort="quick")
    assert report.findings == []
    assert torch.equal(report.robust, uf.audit(sliced, x, y, THREAT, effort="quick").robust)


def test_targets_that_are_the_labels_are_refused():
    net = small_cnn()
    x, y = labelled(net)
    for targets in y, torch.cat([y[:1], (y[1:] + 1) % 4]):
        with pytest.raises(uf.InputError, match=r"own label.*\(labels \+ 1\) % classes"):
            uf.attacks.PGD()(net, x, y, uf.Linf(1e-6), targets=targets)
    assert not uf.attacks.PGD()(net, x, y, uf.Linf(1e-6), targets=(y + 1) % 4).success.any()


@pytest.mark.parametrize("threat", [uf.Linf(1e-9), uf.L2(1e-9), uf.L1(1e-9)], ids=str)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_proposal_that_is_no_image_is_never_a_success(threat, value):
    class Faulty(uf.attacks.Attack):
        def run(self, job):
            job.judge.offer(job.judge.indices, job.judge.images + value)

    net = small_cnn()
    result = Faulty()(net, *labelled(net), threat)
    assert (result.success.any(), result.examples.isfinite().all()) == (False, True)


@pytest.mark.parametrize("attack", [uf.attacks.PGD(), uf.attacks.APGD(restarts=2), uf.attacks.Square(50)], ids=str)
def test_a_transfer_attacks_its_source_alone_and_runs_the_target_only_to_score(attack):
    source, net, seen = small_cnn(seed=1), small_cnn(), []
    x, y = labelled(net, 40)
    result = attack(Lambda(lambda x, net: seen.append(len(x)) or net(x), net), x, y, uf.Linf(0.05), via=source)
    torch.testing.assert_close(result.examples, attack(source, x, y, uf.Linf(0.05)).examples)
    assert torch.equal(result.success, net(result.examples).argmax(1) != y)
    assert seen == [40, int((~result.success).sum())]  # the examples, and then the clean images that they spared


def test_the_advice_on_outputs_and_ranges_gives_the_right_figure():
    net = small_cnn(2)
    x, y = labelled(net, 40)
    expected = uf.audit(net, x, y, THREAT, effort="quick").robust

    def probability(x):
        return net(x).softmax(1)[:, 1:]

    wide = Lambda(lambda x, net: net(x / 255), net)
    with pytest.raises(uf.InputError, match=r"Prepared\(model, std=\[1 / 255\]\)"):
        uf.audit(wide, 255 * x, y, THREAT)
    both = Lambda(lambda x, _: torch.cat([1 - probability(x), probability(x)], 1), net)
    for model in both, Lambda(lambda x, _: probability(x), net), uf.models.Prepared(wide, std=[1 / 255]):
        assert torch.equal(uf.audit(model, x, y, THREAT, effort="quick").robust, expected)


@pytest.mark.parametrize("holder", ["list", "dict", "closure"])
def test_members_that_are_not_registered_are_judged_in_eval_mode_and_left_as_they_were(entry, holder):
    x, y = labelled(net := small_cnn())
    expected, model = entry(net, x, y, THREAT), Lambda(lambda x: net(x))
    if holder != "closure":
        model.members = [net] if holder == "list" else {0: net}
        model.function = lambda x: model.members[0](x)
    before = snapshot(net.train())
    torch.testing.assert_close(entry(model.to(x.device), x, y, THREAT), expected, atol=0.021, rtol=0)
    assert snapshot(net) == before


def test_a_large_dataset_stays_on_disk_and_gives_the_same_results(monkeypatch, tmp_path):
    x, y = (each.cpu() for each in labelled(small_cnn(), 100))

    def results():
        net, data = small_cnn(), uf.data.Data.from_tensors(TensorDataset(x, y))
        attacked = uf.attacks.PGD(steps=5)(net, TensorDataset(x, y), threat=THREAT)
        uf.train(net, data, uf.training.NFGSM(THREAT), epochs=1, out=tmp_path / "net", progress=False)
        vote = uf.defenses.KernelVote(net, data.train.pixels, data.train.labels)
        chosen = uf.defend(net, data, THREAT, "median").chosen
        return type(data.train.pixels), [attacked.examples, net.state_dict(), vote.samples, chosen.robust]

    in_memory, expected = results()
    monkeypatch.setitem(gathered.__kwdefaults__, "in_memory", 1000)
    on_disk, found = results()
    assert in_memory is torch.Tensor
    assert issubclass(on_disk, DiskTensor)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
