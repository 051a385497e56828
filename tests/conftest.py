import functools
from contextlib import ExitStack

import pytest

from codegen.runtime.launch import LocalRanks


@pytest.fixture(scope="session", autouse=True)
def no_profile(tmp_path_factory):
    """No test, and no process that one starts, reads or writes the user's own profile."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CODEGEN_PROFILE", str(tmp_path_factory.mktemp("profile") / "none.json"))
        yield


@pytest.fixture(scope="session")
def ranks(no_profile):
    """`ranks(2).run(fn, ...)`, with one pool per size because importing torch takes seconds."""
    with ExitStack() as pools:
        yield functools.cache(lambda size: pools.enter_context(LocalRanks(size)))
