import multiprocessing
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from folders import ROOT

from codegen.harness.ranks import LocalRanks, RankFailure, tell
from codegen.plan.errors import RankFailed


def scaled_sum(tensor, *, scale):
    tell(("starting", dist.get_rank()))
    dist.all_reduce(tensor)
    return tensor * scale + dist.get_rank()


def raise_on_last_rank():
    if dist.get_rank() == 1:
        raise ValueError("first line\nsecond line")
    dist.barrier()


def kill_last_rank():
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()


def test_results_come_by_value_in_rank_order_with_messages(ranks):
    messages = []
    results = ranks(2).run(scaled_sum, torch.ones(2), scale=10, on_message=messages.append)
    assert [result.tolist() for result in results] == [[20, 20], [21, 21]]
    assert not results[0].is_shared()
    assert sorted(messages) == [("starting", 0), ("starting", 1)]


def test_ranks_are_reused_and_follow_the_parents_folder_and_path(ranks, tmp_path, monkeypatch):
    pids = ranks(2).run(os.getpid)
    (tmp_path / "late_module.py").write_text("import os\ndef where(): return os.getpid(), os.getcwd()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert ranks(2).run(__import__("late_module").where) == [(pid, os.getcwd()) for pid in pids]


def test_an_exception_is_reported_and_ends_the_ranks(ranks):
    pids = ranks(2).run(os.getpid)
    with pytest.raises(RankFailure) as failure:
        ranks(2).run(raise_on_last_rank)
    assert (failure.value.rank, failure.value.cause) == (1, "ValueError: first line")
    assert "raise_on_last_rank" in failure.value.traceback
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_a_death_is_blamed_rather_than_the_peers_broken_connection(ranks):
    with pytest.raises(RankFailure, match="rank 1: died of signal 9"):
        ranks(2).run(kill_last_rank)


def settings():
    return torch.get_num_threads(), os.environ["GLOO_SOCKET_IFNAME"][:2], multiprocessing.get_start_method()


def test_ranks_get_their_settings_and_the_parent_keeps_its_own(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
    before = dict(os.environ)
    with LocalRanks(1) as pool:
        assert pool.run(settings) == [(1, "lo", multiprocessing.get_all_start_methods()[0])]
    assert os.environ == before


def test_a_timeout_shows_where_the_rank_stands():
    with LocalRanks(1, timeout=0.5) as pool, pytest.raises(RankFailure, match="timed out") as failure:
        pool.run(time.sleep, 1000)
    assert "in _call" in failure.value.traceback


SCRIPT = """
import os, time
{preamble}
from codegen.plan.errors import RankFailed
from codegen.harness.ranks import LocalRanks, tell

def work():
    tell(os.getpid())
    time.sleep(1000)

{guard}
    LocalRanks(1).run(work, on_message=lambda pid: print(pid, flush=True))
"""


def start_script(folder, guard="if __name__ == '__main__':", preamble=""):
    (folder / "script.py").write_text(SCRIPT.format(guard=guard, preamble=preamble))
    env = os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": str(folder)}
    command = [sys.executable, folder / "script.py"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=env, text=True, start_new_session=True, **pipes)


@pytest.mark.parametrize(("send", "number"), [(os.kill, signal.SIGKILL), (os.killpg, signal.SIGTERM)])
def test_ranks_run_a_scripts_function_and_die_with_it(tmp_path, send, number):
    with start_script(tmp_path) as parent:
        assert int(parent.stdout.readline()) != parent.pid
        assert list(tmp_path.glob("codegen-ranks-*"))
        send(parent.pid, number)
        parent.communicate(timeout=60)  # the rank holds the same pipes, so they close only when it ends
    assert not list(tmp_path.glob("codegen-ranks-*"))


INTERRUPTIBLE = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"  # even as a background job
SLOW_START = "if __name__ != '__main__': print('starting', flush=True); time.sleep(1000)"


@pytest.mark.parametrize("start", ["", SLOW_START], ids=["in a job", "while starting"])
def test_ctrl_c_prints_only_the_parents_traceback_and_leaves_nothing(tmp_path, start):
    with start_script(tmp_path, preamble=f"{INTERRUPTIBLE}\n{start}") as parent:
        assert parent.stdout.readline()
        os.killpg(parent.pid, signal.SIGINT)
        assert parent.communicate(timeout=60)[1].count("KeyboardInterrupt") == 1
    assert not list(tmp_path.glob("codegen-ranks-*"))


def test_a_script_that_never_closes_its_ranks_still_ends(tmp_path):
    guard = "if __name__ == '__main__':\n    (pool := LocalRanks(1)).run(int)\nif False:"
    with start_script(tmp_path, guard) as parent:
        assert parent.communicate(timeout=120) == ("", "") and parent.returncode == 0
    assert not list(tmp_path.glob("codegen-ranks-*"))


def test_an_unguarded_script_is_refused(tmp_path):
    with start_script(tmp_path, "if True:") as parent:
        errors = parent.communicate(timeout=120)[1]
    assert "if __name__ == '__main__':" in errors and "rank 0: exited with code 1" in errors
    assert not list(tmp_path.glob("codegen-ranks-*"))


def _relays_first():
    dist.barrier()
    if dist.get_rank() == 0:
        raise RankFailed("rank 1 failed")
    time.sleep(0.05)
    raise ValueError("the cause")


def test_the_rank_that_failed_is_named_and_not_one_that_relays_it():
    with LocalRanks(2) as pool, pytest.raises(RankFailure, match="rank 1: ValueError: the cause"):
        pool.run(_relays_first)
