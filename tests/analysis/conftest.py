import json

import pytest


@pytest.fixture
def compare(baton, workdir):
    """The groups that `baton compare --json` prints, which must be strict JSON."""

    def groups(*argv):
        result = baton("compare", "--json", *argv)
        assert result.code == 0, result.err
        return json.loads(result.out, parse_constant=pytest.fail)

    return groups
