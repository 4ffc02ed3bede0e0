"""What leaves the library: tables, CSV, LaTeX, notebooks, and the page for a reader who was not there."""

import csv
import io
import re

import pytest
import torch
from helpers import Lambda, labelled, small_cnn

import unfooled as uf
from unfooled.reporting import guidance
from unfooled.reporting.comparisons import summary
from unfooled.reporting.gallery import report_gallery

FORMULAS = ["=1+1.png", "+x.png", "-2.png", "@a.png", " =b.png", "\tc.png"]


@pytest.fixture(scope="module")
def inputs():
    net = small_cnn()
    net.class_names = ["<b>a", "=b", "c_1", "d"]
    x, y = labelled(net, 48)
    y[:6] = (y[:6] + 1) % 4
    return net, x, y


@pytest.fixture(scope="module")
def curve(inputs):
    names = [*FORMULAS, 'é, "7"\n.png', *(f"{n}.png" for n in range(41))]
    return uf.audit(*inputs, uf.Linf(), corruptions=True, image_names=names, data_name="mine", split_name="test")


@pytest.fixture(scope="module")
def fixed(inputs):
    return uf.audit(*inputs, uf.Linf(0.01))


def test_the_table_has_each_images_facts(inputs, curve, fixed):
    pytest.importorskip("pandas")
    (net, x, y), rows = inputs, curve.to_pandas()
    scores = net(x).detach().cpu()
    margins = scores[range(48), y.cpu()] - scores.scatter(1, y.cpu()[:, None], -torch.inf).amax(1)
    assert (rows.name.tolist(), rows.label.tolist()) == (curve.image_names, y.tolist())
    assert rows.prediction_name.tolist() == [net.class_names[n] for n in net(curve.examples).argmax(1)]
    assert rows.clean_margin.tolist() == pytest.approx(margins.tolist(), abs=1e-5)
    assert rows.radius.tolist() == pytest.approx((curve.examples - x).abs().amax((1, 2, 3)).tolist())
    assert rows.stage.isna().tolist() == [True] * 6 + [False] * 42
    rows = fixed.to_pandas()
    assert ((rows.margin < 0) == (rows.robust == 0)).all()
    assert rows.stage.value_counts().to_dict() == {s.name: s.breaks for s in fixed.stages if s.breaks}
    result = uf.attacks.PGD(5)(*inputs, uf.Linf(0.01))
    assert ((result.to_pandas().margin < 0) == result.to_pandas().success).all()


def test_a_file_name_stays_text_in_a_spreadsheet(curve, tmp_path):
    curve.to_csv(tmp_path / "images.csv")
    rows = list(csv.DictReader(io.StringIO((tmp_path / "images.csv").read_bytes().decode("utf-8-sig"), newline="")))
    assert [row["name"] for row in rows] == [*(f"'{name}" for name in FORMULAS), *curve.image_names[6:]]
    assert {row["label_name"] for row in rows} == {"<b>a", "'=b", "c_1", "d"}
    assert torch.equal(torch.tensor([float(row["radius"]) for row in rows]), curve.radii)
    assert torch.equal(torch.tensor([float(row["margin"]) for row in rows]), curve.margins)


def test_corruptions_are_those_of_the_natural_transformations(inputs, curve):
    found = {(each.kind, each.strength): each for each in curve.corruptions}
    assert {kind for kind, _ in found} == {"noise", "blur", "JPEG", "brightness", "contrast", "rotation", "shift"}
    for key, name, amount in (("JPEG", "quality 20"), "jpeg", 20), (("contrast", "× 0.3"), "contrast", 0.3):
        assert found[key].accuracy == uf.attacks.natural.sweep(*inputs, name, [amount])[amount]
    assert all(each.interval[0] <= each.accuracy <= each.interval[1] for each in curve.corruptions)
    assert uf.audit(*inputs, uf.Linf(0)).corruptions == []


def test_the_gallery_spreads_over_the_classes_and_shows_no_clean_mistake(curve, fixed):
    for report in curve, fixed:
        shown = report_gallery(report, 48)
        assert len(shown) == 42
        assert all(each.before == each.label for each in shown)
        assert len({each.label for each in shown[:4]}) == 4
    medians = [curve.radii[(curve.labels == n) & (curve.radii > 0)].median() for n in range(4)]
    first, weakest = report_gallery(curve, 1)[0], int(torch.stack(medians).argmin())
    assert first.label == curve.class_names[weakest]
    assert (first.example - first.clean).abs().max() == curve.radii[(curve.labels == weakest) & (curve.radii > 0)].min()


def test_the_page_says_what_it_covers_and_what_to_do(inputs, curve):
    page = uf.reporting.audit_page(curve)
    facts = curve.model_digest[:12], curve.data_digest[:12], "split test", "8 × 8 pixels", curve.date, uf.__version__
    assert all(fact in page for fact in facts)
    assert re.search(r"<h1>A change of [\d.]+/255", page)
    assert "Common corruptions" in page
    weak = uf.audit(*inputs, uf.Linf(0.1))
    assert "normal for a model that was not trained against attacks" in guidance.context(weak)
    assert guidance.next_steps(weak, None)[0].code == "uf.audit(model, images, labels, uf.Linf())"
    names = {"uf": uf, "report": curve, **dict(zip(("model", "images", "labels"), inputs, strict=True))}
    exec(guidance.next_steps(curve, None)[-1].code, names)


def test_only_what_the_library_does_to_the_images_is_described(inputs):
    net, x, y = inputs
    own = Lambda(lambda x, net: net(x), net)
    own.crop = torch.nn.Identity()
    prepared = uf.models.Prepared(own, [0], [1], crop=0.875, crop_mode="squash")
    plain, described = (uf.audit(model, x, y, uf.Linf(0)) for model in (own, prepared))
    assert plain.preprocessing == "its own normalisation"
    assert described.preprocessing.startswith("scaled by timm's transform (squash, bicubic) and cropped to 87.5%")
    assert described.model_name == "Lambda"


def test_results_have_a_short_repr_and_show_themselves(inputs, curve, fixed):
    result = uf.attacks.PGD(2)(*inputs, uf.Linf(0.01))
    evaluation = uf.evaluate(*inputs, [uf.Linf(0.01), uf.L0(1)], attacks=["fgsm", "square"], seeds=1, effort="quick")
    assert evaluation["Square"].note == "It has no L0 form."
    page, picture = uf.reporting.audit_page(fixed), uf.reporting.image_grid("a", [[(inputs[1][0], "b")]])
    for value in curve, fixed, result, uf.compare(curve, fixed), evaluation, page, picture:
        assert re.fullmatch(r"[A-Z]\w+\(.{10,100}\)", repr(value))
        if value is not picture:
            assert not re.search("<script|<b>a|<html", value._repr_html_())
    assert "95% interval" in curve._repr_html_()
    assert picture._repr_png_().startswith(b"\x89PNG")


@pytest.fixture(scope="module")
def worse(inputs):
    """The same network, but class 0 wins more often."""
    net, x, y = inputs
    return uf.audit(Lambda(lambda x, net: net(x) + x.new_tensor([2, 0, 0, 0]), net), x, y, uf.Linf(0.01))


def test_a_comparison_gives_the_cost_in_clean_accuracy_and_the_change_by_class(fixed, worse):
    comparison = uf.compare(fixed, worse, names=["=old", "new_1"])
    (pair,) = comparison.differences
    assert pair.clean_gain == pytest.approx(worse.clean_accuracy - fixed.clean_accuracy)
    assert sum(each.gain * each.images for each in pair.by_class) == pytest.approx(48 * pair.gain)
    assert [each.clean_gain >= 0 for each in pair.by_class] == [True, False, False, False]
    sentence = summary(comparison, comparison.names)
    assert f"and loses {-100 * pair.clean_gain:.1f} points of clean accuracy" in sentence
    assert all(text in uf.reporting.comparison_page(comparison) for text in (sentence, "Change by class"))
    old, new = csv.DictReader(io.StringIO(uf.reporting.comparison_csv(comparison)))
    assert (old["report"], old["gain"], float(new["gain"])) == ("'=old", "", pair.gain)
    assert r"new\_1 & L$_\infty$ 0.01 & 48" in uf.reporting.comparison_latex(comparison)


def test_the_gate_fails_on_a_significant_loss_and_on_nothing_else(inputs, curve, fixed, worse):
    regressions = uf.evaluation.regressions
    assert regressions(fixed, fixed) == regressions(worse, fixed) == regressions(fixed, curve) == []
    assert any(text.startswith("Clean accuracy is") for text in regressions(fixed, worse))
    for lost, fails in (5, False), (6, True):  # by McNemar's test, p is 2 / 2^lost
        robust = fixed.robust.index_fill(0, fixed.robust.nonzero()[:lost, 0], 0)
        assert bool(regressions(fixed, fixed.model_copy(update={"robust": robust}))) == fails
    halved = curve.model_copy(update={"radii": curve.radii / 2})
    assert regressions(curve, halved)[0].startswith("Robust accuracy at ")
    net, x, y = inputs
    for options in {"threat": uf.Linf(0.02)}, {"threat": uf.Linf(0.01), "top_k": 2}:
        with pytest.raises(uf.InputError, match="another threat, mask or goal"):
            regressions(fixed, uf.audit(*inputs, **options, effort="quick"))
    with pytest.raises(uf.InputError, match="Only 8 of the baseline's 48 images"):
        regressions(fixed, uf.audit(net, x[:8], y[:8], uf.Linf(0.01), effort="quick"))
