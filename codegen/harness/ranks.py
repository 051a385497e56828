"""A pool of local processes in one gloo process group, for `verify`, `bench-bw` and tests."""

import faulthandler
import importlib
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import timedelta
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from pathlib import Path
from traceback import format_exc
from typing import Any, Self
from unittest import mock

# Not a fork server: its ranks would all have the environment and thread count with which it first loaded torch.
_SPAWN = multiprocessing.get_context("spawn")
_START_SECONDS = 120.0  # importing torch is slow, and does not count against a short timeout
_GRACE_SECONDS = 0.2

_parent: Connection | None = None  # set in ranks only
_sending = threading.Lock()


class RankFailure(RuntimeError):
    """A rank raised, died or timed out."""

    def __init__(self, rank: int, cause: str, traceback: str = "") -> None:
        super().__init__(rank, cause, traceback)
        self.rank, self.cause, self.traceback = rank, cause, traceback
        if traceback:
            self.add_note(traceback)

    def __str__(self) -> str:
        return f"rank {self.rank}: {self.cause}"


class LocalRanks:
    """`size` ranks that start on the first `run`, and again after a failure.

    With `imports_main` each imports the main script, whose functions it can then run.
    """

    def __init__(self, size: int, *, timeout: float = 120.0, imports_main: bool = True) -> None:
        if size < 1:
            raise ValueError(f"size must be at least 1, not {size}")
        self.size, self.timeout, self._imports_main = size, timeout, imports_main
        self._ranks: dict[Connection, BaseProcess] = {}
        self._cleanup = ExitStack()
        Finalize(self, self._cleanup.close, exitpriority=0)  # unlike atexit, before multiprocessing joins its children

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._ranks.clear()
        self._cleanup.close()

    def run(
        self, fn: Callable[..., Any], /, *args: Any, on_message: Callable[[Any], object] | None = None, **kwargs: Any
    ) -> list[Any]:
        """Call a top-level function on every rank, and return the results in rank order."""
        job = pickle.dumps((fn, args, kwargs))  # multiprocessing's own pickler would move tensors to shared memory
        try:
            if not self._ranks:
                self._start()
                self._collect(max(self.timeout, _START_SECONDS), None)
            for pipe in self._ranks:
                with suppress(OSError):  # a dead rank is reported by _collect
                    pipe.send((sys.path, os.getcwd(), job))
            return self._collect(self.timeout, on_message)
        except BaseException:
            self.close()
            raise

    def _start(self) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="codegen-ranks-"))
        self._cleanup.callback(shutil.rmtree, self._folder, ignore_errors=True)
        with ExitStack() as restore:
            # Inherited from this process, since the main script may import torch before any code of ours runs.
            for name, value in environment(self.size).items():
                restore.callback(os.environ.update, {name: os.environ[name]} if name in os.environ else {})
                restore.callback(os.environ.pop, name)
                os.environ[name] = value
            if not self._imports_main:
                restore.enter_context(mock.patch.dict(vars(sys.modules["__main__"]), __spec__=None, __file__=None))
            resource_tracker.ensure_running()  # or the first start would, and unblock Ctrl-C
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # starting ranks print no tracebacks
            restore.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            for rank in range(self.size):
                ours, theirs = _SPAWN.Pipe()
                process = _SPAWN.Process(target=_serve, args=(theirs, rank, self.size, self.timeout, self._folder))
                with theirs:
                    process.start()
                self._ranks[ours] = process
                for step in (ours.close, process.join, process.kill):  # the last runs first
                    self._cleanup.callback(step)

    def _collect(self, timeout: float, on_message: Callable[[Any], object] | None) -> list[Any]:
        deadline = time.monotonic() + timeout
        results: list[Any] = [None] * self.size
        raised: RankFailure | None = None
        pending = dict(enumerate(self._ranks))
        while pending and (left := deadline - time.monotonic()) > 0:
            wait(pending.values(), min(left, 1.0))
            for rank, pipe in tuple(pending.items()):
                kind, value = self._receive(rank, pipe)
                if kind == "message" and on_message is not None:
                    on_message(value)
                elif kind in ("result", "error"):
                    results[rank] = value
                    del pending[rank]
                if kind == "error" and raised is None:
                    # A rank that raises stays connected, so a peer's death can be a deeper cause.
                    raised, deadline = RankFailure(rank, *value), time.monotonic() + _GRACE_SECONDS
                elif kind == "error" and raised and _is_relayed(raised.cause) and not _is_relayed(value[0]):
                    raised = RankFailure(rank, *value)
        if raised is not None:
            raise raised
        if pending:
            for pipe in pending.values():
                os.kill(self._ranks[pipe].pid, signal.SIGUSR1)  # type: ignore[arg-type]
            time.sleep(_GRACE_SECONDS)
            stacks = "\n".join(f"rank {rank}: {self._stack(rank)}" for rank in pending)
            raise RankFailure(min(pending), f"timed out after {timeout:g} s (unfinished ranks: {[*pending]})", stacks)
        return results

    def _receive(self, rank: int, pipe: Connection) -> tuple[str, Any]:
        process = self._ranks[pipe]
        if process.is_alive() and not pipe.poll():
            return "nothing", None
        with suppress(EOFError, OSError):
            if pipe.poll():  # a child of a dead rank may keep its pipe open
                return pickle.loads(pipe.recv_bytes())
        process.join(5)
        if (code := process.exitcode) is None:
            raise RankFailure(rank, "closed its connection")
        cause = f"died of signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
        raise RankFailure(rank, cause, self._stack(rank))

    def _stack(self, rank: int) -> str:
        path = self._folder / f"stack-{rank}"
        return path.read_text() if path.exists() else ""


def tell(message: object) -> None:
    """Pass `message` to the `on_message` of the current `run`. Outside a rank, do nothing."""
    _send("message", message)


def _is_relayed(cause: str) -> bool:
    """Such a rank only reports that another has failed, and may be heard before that one."""
    return cause.startswith("RankFailed:")


def environment(size: int) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads, loopback = str(max(1, cores // size)), "lo" if sys.platform == "linux" else "lo0"
    return {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}


def _send(kind: str, value: object) -> None:
    if _parent is not None:
        message = pickle.dumps((kind, value))
        with _sending:
            _parent.send_bytes(message)


def _serve(pipe: Connection, rank: int, size: int, timeout: float, folder: Path) -> None:
    """The life of one rank."""
    global _parent
    _parent = pipe
    os.setsid()  # signals to the job reach only the parent, so somebody is left to clean up
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    multiprocessing.set_start_method(None, force=True)  # a job's data loaders start as they would under torchrun
    threading.Thread(target=_exit_with_parent, args=(folder,)).start()
    stacks = os.open(folder / f"stack-{rank}", os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR1, stacks, all_threads=False)
    with suppress(EOFError, OSError):
        _answer(_join, rank, size, timeout, folder)
        while True:
            _answer(_call, *pipe.recv())


def _answer(work: Callable[..., object], *args: object) -> None:
    try:
        result = work(*args)
        sys.stdout.flush()  # ranks end by SIGKILL
        _send("result", result)
    except BaseException as error:
        _send("error", (": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]]), format_exc()))


def _join(rank: int, size: int, timeout: float, folder: Path) -> None:
    import torch.distributed as dist

    # Longer than the parent's timeout, which can show where every rank stands.
    patience, store = timedelta(seconds=timeout + _START_SECONDS), dist.FileStore(str(folder / "store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=patience)


def _call(path: list[str], cwd: str, job: bytes) -> object:
    sys.path[:] = path
    os.chdir(cwd)
    importlib.invalidate_caches()
    fn, args, kwargs = pickle.loads(job)
    return fn(*args, **kwargs)


def _exit_with_parent(folder: Path) -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)
