from benchmarks.chaos import drill


def test_a_short_drill(tmp_path):
    landed, runs = drill(tmp_path, interruptions=4, steps=30, seed=1)
    assert landed.total() == 4 and runs >= 1
