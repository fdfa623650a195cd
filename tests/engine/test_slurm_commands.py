import signal
import sys

import pytest

from baton.cluster.slurm import client as slurm


@pytest.mark.parametrize("warning", [signal.SIGUSR1, signal.SIGUSR2])
def test_a_command_outlives_a_warning_to_the_whole_job(warning):
    warned = f"import os; os.kill(os.getpid(), {warning.value}); print('done')"
    assert slurm.run(sys.executable, "-c", warned) == "done\n"
    assert warning not in signal.pthread_sigmask(signal.SIG_BLOCK, ())
