import functools
from contextlib import ExitStack

import pytest

from codegen.runtime.launch import LocalRanks


@pytest.fixture(scope="session")
def ranks():
    """`ranks(2).run(fn, ...)`, with one pool per size because importing torch takes seconds."""
    with ExitStack() as pools:
        yield functools.cache(lambda size: pools.enter_context(LocalRanks(size)))
