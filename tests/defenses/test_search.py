import pytest

import unfooled as uf

THREAT = uf.Linf(0.15)


def test_it_finds_that_one_bit_defends_digits_from_a_simple_attack(checkpoint, digits):
    choice = uf.defend(uf.load(checkpoint), digits, THREAT, "bit-depth", clean_loss=0.05, images=100)
    assert (choice.model.bits, choice.within_limit, len(choice.trials)) == (1, True, 6)
    assert choice.chosen.robust > choice.bare.robust + 0.3


def test_the_limit_on_clean_accuracy_comes_first(checkpoint, digits):
    choice = uf.defend(uf.load(checkpoint), digits, THREAT, "median", clean_loss=0, images=60)
    allowed = [trial for trial in choice.trials if trial.clean >= choice.bare.clean]
    best = max(allowed, key=lambda t: t.robust) if allowed else max(choice.trials, key=lambda t: t.clean)
    assert (choice.chosen, choice.within_limit) == (best, bool(allowed))
    assert not uf.defend(
        uf.load(checkpoint), digits, THREAT, "median", clean_loss=0, images=30, fixed={"size": 7}
    ).within_limit


def test_every_setting_of_the_vote_is_searched_unless_it_is_fixed(checkpoint, digits):
    choice = uf.defend(uf.load(checkpoint), digits, THREAT, images=4, fixed={"steps": 1})
    varied = {name for name in choice.chosen.settings if len({trial.settings[name] for trial in choice.trials}) > 1}
    assert varied | {"quorum"} == set(choice.chosen.settings) - {"steps"}
    assert choice.chosen.final
    assert choice.model.settings == choice.chosen.settings
    with pytest.raises(uf.InputError, match="no setting 'speed'"):
        uf.defend(uf.load(checkpoint), digits, THREAT, images=4, fixed={"speed": 1})


def test_a_radius_for_each_image_is_refused(checkpoint, digits):
    with pytest.raises(uf.InputError, match="one radius for all images"):
        uf.defend(uf.load(checkpoint), digits, uf.Linf([0.1, 0.2]), images=2)
