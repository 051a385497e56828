"""What shortens a gloo exchange touches only gloo's threads, and changes no result or error."""

import os
import sys
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from codegen.runtime.transport import gloo_latency, open_transport

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduler")


def threads():
    return {int(task.name): (task / "comm").read_text().strip() for task in Path("/proc/self/task").iterdir()}


def check_policies():
    before = threads()
    group = dist.new_group()
    dist.barrier(group)
    chosen, *others = new = sorted(set(threads()) - set(before))
    assert {threads()[thread] for thread in new} == {"gloo_tcp_loop", "pt_gloo_runloop"}
    os.sched_setscheduler(chosen, os.SCHED_IDLE, os.sched_param(0))
    open_transport(group, "cpu", shared_memory=True)
    assert {os.sched_getscheduler(thread) for thread in others} == {os.SCHED_OTHER}
    open_transport(group, "cpu", shared_memory=False)
    assert {os.sched_getscheduler(thread) for thread in others} == {os.SCHED_BATCH}
    assert (os.sched_getscheduler(chosen), os.sched_getscheduler(0)) == (os.SCHED_IDLE, os.SCHED_OTHER)
    dist.destroy_process_group(group)


def test_only_gloos_threads_change_and_only_when_gloo_is_the_route(ranks):
    ranks(2).run(check_policies)


def check_late_and_absent_peers():
    group = dist.new_group(timeout=timedelta(seconds=2))
    dist.barrier()
    transport = open_transport(group, "cpu", shared_memory=False)
    with (
        mock.patch.object(gloo_latency, "may_poll", return_value=True),
        mock.patch.object(gloo_latency, "poll", wraps=gloo_latency.poll) as poll,
    ):
        time.sleep(0.1 * transport.rank)
        assert transport.all_reduce.run(torch.tensor([1.0 + transport.rank])).item() == 3
        assert transport.all_reduce.run(torch.ones(gloo_latency.POLLED_BYTES)).unique().item() == 2
        assert poll.call_count == 1
        if transport.rank == 0:
            with pytest.raises(RuntimeError, match="Timed out"):
                transport.all_reduce.run(torch.ones(1))
    dist.barrier()
    dist.destroy_process_group(group)


def test_polling_outlasts_a_late_peer_and_keeps_the_timeout(ranks):
    ranks(2).run(check_late_and_absent_peers)
