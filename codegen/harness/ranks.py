"""A pool of local processes in one gloo group, for `verify` and for tests."""

import faulthandler
import importlib
import io
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from pathlib import Path
from traceback import format_exc
from types import ModuleType
from typing import Any, Self

_BOOT = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _serve; _serve(int(sys.argv[1]))"
_START_SECONDS = 120.0  # importing torch is slow, and does not count against a short timeout
_GRACE_SECONDS = 0.2
_MAIN_ALIAS = "__mp_main__"  # multiprocessing's name for it, which the parent already resolves to __main__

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
    """`size` ranks that start on the first `run`, and again on the first one after a failure."""

    def __init__(self, size: int, *, timeout: float = 120.0) -> None:
        if size < 1:
            raise ValueError(f"size must be at least 1, not {size}")
        self.size, self.timeout = size, timeout
        self._processes: list[subprocess.Popen[bytes]] = []
        self._pipes: list[Connection] = []
        self._stop: Callable[[], object] = lambda: None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._stop()

    def run(
        self, fn: Callable[..., Any], /, *args: Any, on_message: Callable[[Any], object] | None = None, **kwargs: Any
    ) -> list[Any]:
        """Call a top-level function on every rank, and return the results in rank order."""
        job = pickle.dumps((sys.path, os.getcwd(), pickle.dumps((fn, args, kwargs))))
        try:
            if not self._processes:
                self._start()
            for pipe in self._pipes:
                with suppress(OSError):  # a dead rank is reported by _collect
                    pipe.send_bytes(job)
            return self._collect(self.timeout, on_message)
        except BaseException:
            self.close()
            raise

    def _start(self) -> None:
        if _parent is not None:
            raise RuntimeError("a rank cannot start ranks: is `if __name__ == '__main__':` missing from the script?")
        self._folder = Path(tempfile.mkdtemp(prefix="codegen-ranks-"))
        self._stop = weakref.finalize(self, _kill, self._processes, self._pipes, self._folder)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        threads = str(max(1, cores // self.size))
        loopback = "lo" if sys.platform == "linux" else "lo0"
        env = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}
        script = getattr(sys.modules["__main__"], "__file__", None)
        for rank in range(self.size):
            ours, theirs = socket.socketpair()
            self._pipes.append(Connection(ours.detach()))
            self._pipes[rank].send((rank, self.size, self.timeout, self._folder, os.getpid(), script))
            with theirs:
                command = [sys.executable, "-c", _BOOT, str(theirs.fileno()), *map(str, sys.path)]
                # In a session of their own, ranks leave Ctrl-C to the parent and print no tracebacks.
                self._processes.append(
                    subprocess.Popen(
                        command, env=env, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
                    )
                )
        self._collect(max(self.timeout, _START_SECONDS), None)

    def _collect(self, timeout: float, on_message: Callable[[Any], object] | None) -> list[Any]:
        deadline = time.monotonic() + timeout
        results: dict[int, Any] = {}
        raised: RankFailure | None = None
        pending = list(range(self.size))
        while pending and (left := deadline - time.monotonic()) > 0:
            ready = wait([self._pipes[rank] for rank in pending], min(left, 1.0))
            for rank in tuple(pending):
                if self._pipes[rank] not in ready:
                    if self._processes[rank].poll() is not None and not self._pipes[rank].poll():
                        raise self._death(rank)  # a child of the rank keeps its pipe open
                    continue
                try:
                    message = self._pipes[rank].recv_bytes()
                except (EOFError, OSError):
                    raise self._death(rank) from None
                kind, value = pickle.loads(message)
                if kind == "message":
                    if on_message is not None:
                        on_message(value)
                    continue
                pending.remove(rank)
                if kind == "result":
                    results[rank] = value
                elif raised is None:
                    # A rank that raises stays connected, so only a peer's death can be a deeper cause.
                    raised, deadline = RankFailure(rank, *value), time.monotonic() + _GRACE_SECONDS
        if raised is not None:
            raise raised
        if pending:
            for rank in pending:
                self._processes[rank].send_signal(signal.SIGUSR1)
            time.sleep(_GRACE_SECONDS)
            stacks = "\n".join(f"rank {rank}: {self._stack(rank)}" for rank in pending)
            raise RankFailure(pending[0], f"timed out after {timeout:g} s (unfinished ranks: {pending})", stacks)
        return [results[rank] for rank in range(self.size)]

    def _death(self, rank: int) -> RankFailure:
        try:
            code = self._processes[rank].wait(5)
        except subprocess.TimeoutExpired:
            return RankFailure(rank, "closed its connection")
        cause = f"died of signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
        return RankFailure(rank, cause, self._stack(rank))

    def _stack(self, rank: int) -> str:
        path = self._folder / f"stack-{rank}"
        return path.read_text() if path.exists() else ""


def tell(message: object) -> None:
    """Pass `message` to the `on_message` of the current `run`. Outside a rank, do nothing."""
    _send("message", message)


def _kill(processes: list[subprocess.Popen[bytes]], pipes: list[Connection], folder: Path) -> None:
    for process in processes:
        process.kill()
    while processes:
        processes.pop().wait()
    while pipes:
        pipes.pop().close()
    shutil.rmtree(folder, ignore_errors=True)


def _send(kind: str, value: object) -> None:
    if _parent is not None:
        message = pickle.dumps((kind, value))  # Connection.send would share tensors through descriptors
        with _sending:
            _parent.send_bytes(message)


def _answer(work: Callable[[], object]) -> None:
    try:
        result = work()
        sys.stdout.flush()  # ranks end by SIGKILL
        _send("result", result)
    except BaseException as error:
        cause = ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])
        _send("error", (cause, format_exc()))


def _serve(descriptor: int) -> None:
    """The life of one rank."""
    global _parent
    _parent = pipe = Connection(descriptor)
    os.set_inheritable(descriptor, False)
    rank, size, timeout, folder, parent_pid, script = pipe.recv()
    watcher = threading.Thread(target=_die_with, args=(parent_pid, folder), daemon=True)
    watcher.start()
    stacks = os.open(folder / f"stack-{rank}", os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR1, stacks, all_threads=False)

    def join() -> None:
        import torch.distributed as dist

        # Longer than the parent's timeout, which can show where every rank stands.
        patience = timedelta(seconds=timeout + _START_SECONDS)
        store = dist.FileStore(str(folder / "store"), size)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=patience)

    def call() -> object:
        sys.path[:], cwd, job = pickle.loads(message)
        os.chdir(cwd)
        importlib.invalidate_caches()
        fn, args, kwargs = _JobUnpickler(job, script).load()
        return fn(*args, **kwargs)

    with suppress(EOFError, OSError):
        _answer(join)
        while True:
            message = pipe.recv_bytes()
            _answer(call)
    watcher.join()


def _die_with(parent_pid: int, folder: Path) -> None:
    # Polling works everywhere; PR_SET_PDEATHSIG would fire when the starting *thread* ends.
    while os.getppid() == parent_pid:
        time.sleep(0.5)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


class _JobUnpickler(pickle.Unpickler):
    """Loads the parent's script only if the job needs something from it, and never as `__main__`."""

    def __init__(self, job: bytes, script: str | None) -> None:
        super().__init__(io.BytesIO(job))
        self._script = script

    def find_class(self, module: str, name: str) -> Any:
        if module == "__main__" and self._script is not None:
            module = _MAIN_ALIAS
            if sys.modules[module].__name__ != module:
                loaded = sys.modules[module] = ModuleType(module)
                loaded.__file__ = self._script
                exec(compile(Path(self._script).read_bytes(), self._script, "exec"), vars(loaded))
        return super().find_class(module, name)
