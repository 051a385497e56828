"""Local ranks that run one function for as long as it takes, as under torchrun, but meet without an open port."""

import fcntl
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from codegen.harness.ranks import environment
from codegen.plan.errors import CodegenError, RankFailed

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 6.0
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run_job(size: int, function: Callable[[Any, str], object], argument: Any) -> int:
    """Each rank calls `function(argument, init_method)`. Returns the signal that ended the job, or raises.

    The first rank that ends takes the others with it, and none outlives this process.
    """
    received: list[int] = []
    with tempfile.TemporaryDirectory(prefix="codegen-job-") as folder, ExitStack() as cleanup:
        cleanup.callback(os.close, held := os.open(folder, os.O_RDONLY))
        fcntl.flock(held, fcntl.LOCK_SH)  # or systemd would delete the store after some idle days
        for number in _SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                cleanup.callback(signal.signal, number, signal.signal(number, lambda got, _: received.append(got)))
        ranks = [_start(rank, size, folder, (function, argument), cleanup) for rank in range(size)]
        while not received and all(rank.poll() is None for rank in ranks):
            time.sleep(_POLL_SECONDS)
        ended = {at: rank.returncode for at, rank in enumerate(ranks) if rank.poll() is not None}
        is_asked_for = bool(received)
        for rank in ranks:
            rank.terminate()
        deadline, signals = time.monotonic() + _GRACE_SECONDS, len(received)
        while time.monotonic() < deadline and len(received) == signals and any(rank.poll() is None for rank in ranks):
            time.sleep(_POLL_SECONDS)
        if is_asked_for:
            return received[0]
        raise _cause(ended, Path(folder))


def _start(rank: int, size: int, folder: str, call: object, cleanup: ExitStack) -> subprocess.Popen[bytes]:
    places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    ours = environment(size)
    threads = {
        name: os.environ["OMP_NUM_THREADS"] for name in ours if "THREADS" in name and "OMP_NUM_THREADS" in os.environ
    }
    loopback = {"NCCL_SOCKET_IFNAME": ours["GLOO_SOCKET_IFNAME"]}
    env = os.environ | ours | threads | loopback | {name: str(value) for name, value in places.items()}
    # In a session of its own, Ctrl-C reaches only this process, which is then left to clean up.
    command = [sys.executable, "-m", __name__, folder]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, env=env, start_new_session=True, bufsize=0)
    cleanup.enter_context(process)
    cleanup.callback(process.kill)
    assert process.stdin is not None
    with suppress(BrokenPipeError):  # a dead rank is reported later
        process.stdin.write(pickle.dumps(call))
    return process


def _cause(ended: dict[int, int], folder: Path) -> Exception:
    """A rank that died comes first, as the errors of the others follow from that."""
    rank, code = min(ended.items(), key=lambda pair: pair[1])
    if code < 0:
        return RankFailed(f"rank {rank} died of signal {-code} ({signal.strsignal(-code)})")
    if errors := sorted(folder.glob("error-*"), key=lambda file: file.stat().st_mtime_ns):
        return pickle.loads(errors[0].read_bytes())
    return RankFailed(f"rank {rank} exited with code {code}")


def _be_a_rank(folder: Path) -> int:
    function, argument = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, args=(folder,), daemon=True).start()
    try:
        function(argument, (folder / "store").as_uri())
    except (CodegenError, OSError) as error:  # the parent prints one message for all
        draft = folder / f"draft-{os.environ['RANK']}"
        draft.write_bytes(pickle.dumps(error))
        draft.rename(folder / f"error-{os.environ['RANK']}")
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def _exit_with_parent(folder: Path) -> None:
    os.read(sys.stdin.fileno(), 1)  # the pipe closes however the parent ends
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    status = _be_a_rank(Path(sys.argv[1]))
    sys.stdout.flush()
    os._exit(status)  # a process group's destructor could wait for a dead rank
