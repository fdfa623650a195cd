"""A URL as a place to write is refused. The scheme is made up, so nothing can be contacted."""

import pytest

URL = "nowhere://user:hunter2@lab/out"


def assert_refused(result, label, workdir):
    assert (result.code, list(workdir.iterdir())) == (2, [])
    assert f"{label} is a URL (nowhere://...)" in result.err
    assert "hunter2" not in result.err


def test_an_export_and_a_plot(baton, workdir):
    assert_refused(baton("export", "run", URL), "OUT_DIR", workdir)
    assert_refused(baton("compare", "--plot", f"{URL}.png"), "--plot", workdir)


@pytest.mark.parametrize("command", ["experiment=debug", "status"])
def test_the_variable_for_the_log_dir(baton, workdir, monkeypatch, command):
    monkeypatch.setenv("BATON_LOG_DIR", URL)
    assert_refused(baton(command), "$BATON_LOG_DIR", workdir)
