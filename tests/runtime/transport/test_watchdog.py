import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import torch

from codegen.runtime.transport import watchdog


def test_a_look_at_the_threads_keeps_none_of_their_tensors():
    def step():
        gradient = torch.ones(3)
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(watchdog.waiting_in).result() is None
        return weakref.ref(gradient)

    gc.disable()
    try:
        assert step()() is None
    finally:
        gc.enable()
