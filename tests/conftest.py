import functools
import os
from contextlib import ExitStack

import pytest

from codegen.harness.ranks import LocalRanks


@pytest.fixture(scope="session", autouse=True)
def no_profile(tmp_path_factory):
    """No test, and no process that one starts, reads or writes the user's own profile."""
    with pytest.MonkeyPatch.context() as patch:
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", f"{cache}/huggingface"))  # it would move with the cache
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")  # TRL reports each trainer
        patch.delenv("CODEGEN_PROFILE", raising=False)
        yield


@pytest.fixture(scope="session")
def ranks(no_profile):
    """`ranks(2).run(fn, ...)`, with one pool per size because importing torch takes seconds."""
    with ExitStack() as pools:
        yield functools.cache(lambda size: pools.enter_context(LocalRanks(size)))
