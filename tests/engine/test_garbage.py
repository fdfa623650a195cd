import gc
import weakref

import pytest

from baton.engine.lightning.loop import garbage_collected_after


class Cycle:
    def __init__(self):
        self.itself = self


def test_cycles_are_collected_after_steps_and_do_not_pile_up():
    made, most = weakref.WeakSet(), 0
    for step in range(1, 2001):
        with garbage_collected_after(step, world_size=2):
            assert not gc.isenabled()
            kept_for_a_step = Cycle()
            made.update([kept_for_a_step, Cycle(), Cycle()])
        most = max(most, len(made))
    assert most < 120 and list(made) == [kept_for_a_step]


@pytest.mark.parametrize("switch", [gc.enable, gc.disable])
def test_a_script_gets_its_collector_back_as_it_was(switch):
    switch()
    try:
        with pytest.raises(SystemExit), garbage_collected_after(1, world_size=2):
            raise SystemExit
        assert gc.isenabled() == (switch is gc.enable)
    finally:
        gc.enable()
