"""Shared memory when set-up, a peer or a call goes wrong, and what it leaves behind."""

import gc
import math
import os
import signal
import sys
import threading
import time
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from codegen.harness.ranks import RankFailure, tell
from codegen.plan.errors import TransportError
from codegen.runtime.transport import host, open_transport, segment
from codegen.runtime.transport.channel import Layout
from codegen.runtime.transport.rendezvous import _channels

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")


def segments():
    gc.collect()
    return {line.split()[5] for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:codegen" in line}


def segment_descriptors():
    return [path for path in Path("/proc/self/fd").iterdir() if "memfd:codegen" in os.path.realpath(path)]


def fresh(**options):
    group = dist.new_group(**options)
    transport = open_transport(group, "cpu", shared_memory=True)
    assert transport.all_reduce.transport == "shared_memory", transport.note
    return group, transport


OBSTACLES = {
    "turned off by CODEGEN_SHARED_MEMORY (rank 1)": (1, lambda: mock.patch.dict(os.environ, CODEGEN_SHARED_MEMORY="0")),
    "no room (rank 0)": (0, lambda: mock.patch("os.posix_fallocate", side_effect=OSError("no room"))),
    "denied (rank 2)": (2, lambda: mock.patch.object(segment, "attach", side_effect=PermissionError("denied"))),
    "ranks 0 and 2 differ in host, namespace or user": (2, lambda: mock.patch("os.geteuid", return_value=-5)),
    "it needs Linux (rank 1)": (1, lambda: mock.patch("sys.platform", "darwin")),
}


def open_with_obstacle(reason):
    culprit, obstacle = OBSTACLES[reason]
    group, before = dist.new_group(), (segments(), segment_descriptors())
    with mock.patch.dict(os.environ, CODEGEN_SHARED_MEMORY=""):  # noqa: SIM117
        with obstacle() if dist.get_rank() == culprit else nullcontext():
            transport = open_transport(group, "cpu")
    assert (segments(), segment_descriptors()) == before
    return transport.all_reduce.transport, transport.note, transport.all_reduce.run(torch.tensor(1)).item()


@pytest.mark.parametrize("reason", OBSTACLES)
def test_an_obstacle_on_one_rank_sends_all_to_the_process_group(ranks, reason):
    assert ranks(3).run(open_with_obstacle, reason) == [("gloo", f"no shared memory: {reason}", 3)] * 3


def check_reuse():
    before = segments()
    group, first = fresh()
    (segment_name,) = segments() - before
    descriptors = segment_descriptors()
    assert {path.stat().st_mode & 0o777 for path in descriptors} == {0o600}
    for _ in range(30):
        assert open_transport(group, "cpu", shared_memory=True).all_reduce.run(torch.tensor(1)) == 2
    assert first.all_reduce.run(torch.tensor(2)) == 4
    assert (segments(), segment_descriptors()) == (before | {segment_name}, descriptors)
    dist.destroy_process_group(group)
    del group, first
    assert segments() == before
    fresh()
    assert len(segments() - before - {segment_name}) == 1


@pytest.mark.slow
def test_a_group_has_one_private_segment_for_as_long_as_it_lives(ranks):
    ranks(2).run(check_reuse)


def check_different_calls():
    rank, (group, _) = dist.get_rank(), fresh()
    for odd_call in (
        lambda transport: transport.all_reduce.run(torch.ones(0)),
        lambda transport: transport.all_reduce.run(torch.ones(1_000_000)),
        lambda transport: transport.all_reduce.run(torch.ones(3, dtype=torch.int32)),
        lambda transport: transport.reduce_scatter.run(torch.ones(3), 0, [1, 1, 1]),
    ):
        transport = open_transport(group, "cpu", shared_memory=True)  # replaces the failed segment
        assert transport.all_reduce.run(torch.tensor(1)) == 3
        with pytest.raises(TransportError, match=r"rank 2 called") as error:
            odd_call(transport) if rank == 2 else transport.all_reduce.run(torch.ones(3))
        assert "all_reduce(torch.float32[3])" in str(error.value)
        with pytest.raises(TransportError, match="an earlier collective failed"):
            transport.all_reduce.run(torch.ones(3))


def test_different_calls_fail_on_every_rank_until_reopened(ranks):
    ranks(3).run(check_different_calls)


def check_stuck_peer():
    group, transport = fresh(timeout=timedelta(seconds=77))
    assert _channels[group].timeout == 77
    _channels[group].timeout = 0.2  # a group timeout this short would make the set-up flaky
    if dist.get_rank() == 0:
        with pytest.raises(TransportError, match=r"rank 1 of the group .* did not join the collective within 0.2 s"):
            transport.all_reduce.run(torch.ones(1))
    dist.barrier()


def test_a_stuck_peer_is_named_after_the_groups_timeout(ranks):
    ranks(2).run(check_stuck_peer)


def check_interrupt():
    group, transport = fresh()

    def interrupt_the_collective():
        while not _channels[group].busy:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    if dist.get_rank() == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs inherit SIG_IGN
        threading.Thread(target=interrupt_the_collective).start()
        with pytest.raises(KeyboardInterrupt):
            transport.all_reduce.run(torch.ones(1))
    dist.barrier()
    with pytest.raises(TransportError, match="KeyboardInterrupt"):
        for _ in range(2):  # rank 0 had published its part, so rank 1 can still finish that one call
            assert transport.all_reduce.run(torch.ones(1)) == 2


def test_ctrl_c_ends_a_wait_and_the_peer_hears_of_it(ranks):
    ranks(2).run(check_interrupt)


def check_message_failures():
    rank, (group, transport) = dist.get_rank(), fresh()
    if rank == 0:
        with pytest.raises(
            TransportError, match=r"expected torch.float32\[3\], but rank 1 sent torch.float32\[900000\]"
        ):
            transport.send_receive.run({}, {1: torch.ones(3)})
    else:
        with pytest.raises(TransportError, match=r"rank 0 of the group .* gave up: rank 0 expected"):
            transport.send_receive.run({0: torch.ones(900_000)}, {})
    with pytest.raises(TransportError, match="an earlier collective failed"):
        transport.send_receive.run({1 - rank: torch.ones(1)}, {})

    transport = open_transport(group, "cpu", shared_memory=True)
    with pytest.raises(TransportError, match=r"called all_reduce.*, while rank 0 waits to exchange a message"):
        transport.all_reduce.run(torch.ones(1)) if rank else transport.send_receive.run({}, {1: torch.ones(1)})

    transport = open_transport(group, "cpu", shared_memory=True)
    _channels[group].timeout = 0.2
    if rank == 0:
        with pytest.raises(TransportError, match=r"rank 1 of the group .* did not send within 0.2 s"):
            transport.send_receive.run({}, {1: torch.ones(1)})
    dist.barrier()


def test_a_message_that_differs_or_never_comes_is_an_error(ranks):
    ranks(2).run(check_message_failures)


def lose_a_peer():
    _, transport = fresh()
    tell(("ready", os.getpid(), dist.get_rank()))
    if dist.get_rank() == 1:
        time.sleep(1000)
    with pytest.raises(TransportError) as error:
        if dist.get_rank() == 0:
            transport.send_receive.run({}, {1: torch.ones(1)})
        else:
            transport.all_reduce.run(torch.ones(1))
    Path(f"error-{dist.get_rank()}.part").write_text(str(error.value))
    Path(f"error-{dist.get_rank()}.part").rename(f"error-{dist.get_rank()}")
    time.sleep(1000)


def test_a_killed_peer_is_named_and_killed_ranks_leave_nothing(ranks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pids, errors, mapped = {}, [tmp_path / "error-0", tmp_path / "error-2"], []

    def kill_once_all_are_ready(message):
        # The pool is held up in this callback, so it cannot end the survivors before they notice.
        pids[message[2]] = message[1]
        if len(pids) == 3:
            mapped.extend(line for line in Path(f"/proc/{pids[1]}/maps").read_text().splitlines() if " rw-s " in line)
            os.kill(pids[1], signal.SIGKILL)
            deadline = time.monotonic() + 60
            while not all(path.exists() for path in errors) and time.monotonic() < deadline:
                time.sleep(0.05)

    with pytest.raises(RankFailure, match="rank 1: died"):  # and the pool kills the rest
        ranks(3).run(lose_a_peer, on_message=kill_once_all_are_ready)
    death = f"rank 1 of the group (pid {pids[1]}) died"
    assert errors[0].read_text() == death
    assert errors[1].read_text().endswith(f"gave up: {death}")  # it waits for rank 0 first
    # All that was shared had no name, so the kernel freed it with the last rank.
    assert mapped and all(line.endswith("(deleted)") for line in mapped)


def test_only_the_segment_with_the_token_is_attached():
    with segment.create("aaaa", 4096) as path, pytest.raises(OSError, match="not this group's segment"):
        segment.attach(path, "bbbb", 4096)


@pytest.mark.parametrize("size", [1, 2, 3, 17, 64, 256])
def test_the_segment_stays_small(size):
    assert Layout(size).length < min(64 << 20, size * (3 << 20))


@pytest.mark.parametrize(
    ("affinities", "quota", "ranks_on_host", "spin"),
    [
        ([{0, 1}, {0, 1}], math.inf, 2, True),
        ([{0, 1}, {0}], math.inf, 2, True),
        ([{0, 1}] * 3, math.inf, 3, False),
        ([{0}, {0}, {1, 2, 3}], math.inf, 3, False),
        ([{0, 1}, {0, 1}], 1.5, 2, False),
        ([{0, 1}, {0, 1}], math.inf, 4, False),
        ([{0}, {1}], math.inf, 4, True),
        ([{0}, {1}], math.inf, 16, False),
    ],
)
def test_ranks_spin_only_with_a_core_each(monkeypatch, affinities, quota, ranks_on_host, spin):
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    assert host.every_rank_has_a_core(affinities, quota, ranks_on_host) == spin


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/pod/job", {"pod/job/cpu.max": "max 100000", "pod/cpu.max": "150000 100000"}, 1.5),
        ("3:cpu:/hidden", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 0.5),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
    ],
)
def test_the_cgroup_quota_is_read(tmp_path, membership, files, quota):
    for name, text in {"cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert host.cpu_quota(tmp_path / "cgroup", tmp_path) == quota
