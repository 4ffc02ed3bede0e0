import pytest
import torch
from helpers import labelled, norm_of, small_cnn

import unfooled as uf


@pytest.mark.parametrize("threat", [uf.Linf(2.6 / 255), uf.Linf(4 / 255), uf.L2(0.1), uf.L1(0.5)], ids=str)
def test_the_files_are_judged_as_they_are_read(tmp_path, threat):
    net = small_cnn()
    x = (labelled(net, 60)[0] * 255).round() / 255
    y = net(x).argmax(1)
    result = uf.attacks.PGD()(net, x, y, threat)
    export = uf.attacks.export_png(net, x, y, result.examples, threat, tmp_path)
    saved = uf.data.read_images(export.paths, (3, 8, 8)).to(x) / 255
    assert norm_of(saved - x, type(threat)).max() <= threat.radius + 1e-5
    assert torch.equal(export.success, net(saved).argmax(1) != y)
    assert export.success.any()
    with pytest.raises(uf.InputError, match=r"00000\.png exists"):
        uf.attacks.export_png(net, x, y, result.examples, threat, tmp_path)


def test_rounding_undoes_the_smallest_changes(tmp_path):
    net = small_cnn()
    x, y = labelled(net, 60)
    result = uf.attacks.FMN()(net, x, y, uf.L2())
    assert result.success.all()
    assert not uf.attacks.export_png(net, x, y, result.examples, uf.L2(), tmp_path).success.all()
