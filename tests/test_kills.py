import random

import kills


def test_killed_commands_resume_to_the_same_files(tmp_path):
    kills.prepare(tmp_path)
    assert [kills.trial(kind, 1, tmp_path, random.Random(1)) for kind in kills.COMMANDS] == [1, 1]
