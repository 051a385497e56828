"""Keeps the ranks of one model in the same call.

A *call* is anything that communicates: a forward, a backward, `generate()`, the gather of a parameter. The ranks agree
on what it is before it starts, and on how it ended afterwards. If it fails on one rank, the others may be waiting in a
collective. That rank then takes part in those with zeros, so that every rank gets an error and the next call works.
"""

import contextlib
import json
import math
import os
import pickle
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist

from codegen.plan.errors import RankFailed, RanksDiffer, TransportError, first_line
from codegen.runtime.sharding.modules import setting
from codegen.runtime.sharding.recomputation import is_inner_backward
from codegen.runtime.transport import watchdog
from codegen.runtime.transport.control import Control

PATIENCE_SECONDS = 15.0
_STUCK_SECONDS = 6.0  # a peer that has been in another collective for this long is not about to come
_SAME_CALLS = "all ranks must make the same calls in the same order"
_BACKWARD = "runs a backward pass"
_GIVES_WAY = "-"  # a precedence, below the digits
MARK = "codegen.lockstep"  # in the metadata of the autograd nodes that a forward returns
_LOGGED = 8192  # collectives; more than a device's queue lets a host run ahead

# For each thread that is running a backward pass, the calls that the pass has begun.
_backward_passes: dict[int, list["Lockstep"]] = {}
on_one_stage = ContextVar("on_one_stage", default=False)  # the ranks of other pipeline stages do not run this code
_workers: set[int] = set()
_all: "weakref.WeakSet[Lockstep]" = weakref.WeakSet()


class Lockstep:
    """One for each set of ranks, shared by all models on them. `failure` is set once the current call has failed."""

    def __init__(self, name: str, ranks: Sequence[int], timeout: float) -> None:
        self.name, self.ranks, self.broken, self.failure = name, tuple(ranks), "", ""
        self.models = 0  # installed so far
        self.late_checks: list[Any] = []
        self._rank, self._timeout = dist.get_rank(), timeout
        # A connection of its own, as the script may block the default one.
        default: Any = dist.distributed_c10d._get_default_store()
        self._store: Any = dist.PrefixStore(f"codegen/{name}", default.clone())
        self._control = Control(self._store, self.ranks.index(self._rank), len(ranks))
        self._turn, self._state = threading.Lock(), threading.RLock()
        self.owner: int | None = None  # the thread that is in a call
        self._what, self._call, self._failures = "", 0, 0
        self._caught_up = 0  # the latest call in which this rank has stood in for its collectives
        self._posted = self._began = time.monotonic()
        self._axes: list[tuple[Callable[[], Any], Collection[int]]] = []
        self._issued: deque[tuple[int, Callable[..., object], tuple[Any, ...]]] = deque(maxlen=_LOGGED)
        self._counts: Counter[int] = Counter()
        self._baseline, self._seen_in = watchdog.collectives_so_far(), 0
        _all.add(self)
        watchdog.on_each_tick(self._watch)

    def __deepcopy__(self, memo: object) -> "Lockstep":
        return self

    def register(self, axis: Any, ranks: Collection[int]) -> int:
        """The axis's number, which is the same on all ranks."""
        self._axes.append((weakref.ref(axis), ranks))
        return len(self._axes) - 1

    def is_inside(self) -> bool:
        """Whether this thread is in a call. A backward pass becomes one here, when it first needs the other ranks."""
        thread = threading.get_ident()
        if self.owner == thread or (thread in _workers and self.owner is not None):
            return True
        if thread not in _backward_passes:
            helps = thread in _workers or torch._C._current_graph_task_id() != -1
            if not (helps and _backward_passes):
                return False
            thread = self.owner if self.owner in _backward_passes else next(reversed(_backward_passes))
        if self.owner != thread:
            self.begin(_BACKWARD)
            self.owner = thread
            _backward_passes[thread].append(self)
        return True

    @contextlib.contextmanager
    def call(self, what: str, advice: str = "") -> Iterator[None]:
        """Inside another call, the ranks only confirm that they have all come this far."""
        if self.is_inside():
            if advice and not on_one_stage.get():
                self._confirm(what, advice)
            yield
            return
        self.begin(what, advice=advice)
        try:
            yield
        except BaseException as error:
            self.end(error)
            raise
        self.end()

    def begin(
        self, what: str, details: str = "", advice: str = "", is_forward: bool = False, gives_way: bool = False
    ) -> dict[int, str]:
        """Returns each rank's `details`. A call with `advice` is one that scripts tend to make on one rank alone.

        Where the calls differ, such a call raises first, and a forward last. The other ranks wait on, because a script
        that catches the error is then in step again.

        A call that `gives_way` is a background thread's. It lets this rank's other threads go first, so that one can
        join the call that the other ranks are in. If none does, that call raises.
        """
        precedence = "0" if advice else "2" if is_forward else "1"
        if self.broken:
            raise TransportError(self.broken)
        self._turn.acquire()
        first_gave_way: dict[int, float] = {}  # after each call
        try:
            while True:
                if gives_way:
                    is_patient = time.monotonic() < first_gave_way.get(self._call, math.inf) + PATIENCE_SECONDS
                    precedence = _GIVES_WAY if is_patient else "3"
                messages = self._meet(what, details, precedence, advice)
                other = next(
                    (rank for rank, message in messages.items() if message[0] != messages[self._rank][0]), None
                )
                if other is None:
                    break
                if precedence == _GIVES_WAY:
                    # Of two background threads, only one steps back.
                    if messages[self._rank][0] == min(each[0] for each in messages.values() if each[2] == _GIVES_WAY):
                        first_gave_way.setdefault(self._call, time.monotonic())
                        self._turn.release()
                        time.sleep(0.005)
                        self._turn.acquire()
                elif precedence == min(message[2] for message in messages.values()):
                    problem = f"rank {self._rank} {what}, but rank {other} {messages[other][0]}"
                    raise RanksDiffer(f"{problem}; {advice or _SAME_CALLS}")
        except BaseException:
            self._turn.release()
            raise
        self._baseline = watchdog.collectives_so_far()
        self._what, self._call, self._began = what, self._control.rounds, time.monotonic()
        self.owner = threading.get_ident()
        return {rank: message[1] for rank, message in messages.items()}

    def run(
        self, axis: int, stand_in: Callable[..., object], description: tuple[Any, ...], work: Callable[[], Any]
    ) -> Any:
        """One collective of the current call. A rank that has left the call takes part in it through
        `stand_in(its own axis, *description)`."""
        with self._state:
            self.raise_failure()
            self._issued.append((axis, stand_in, description))
            self._counts[axis] += 1
        try:
            result = work()
        except TransportError:
            raise
        except Exception:  # it did not get as far as communicating
            with self._state:
                self._issued.pop()
                self._counts[axis] -= 1
            raise
        self.raise_failure()
        return result

    def abandon(self, error: BaseException) -> None:
        """For a rank that has other work to finish before it can end the call. It frees the peers that wait for it."""
        self._fail(self._described(error))
        deadline = time.monotonic() + self._timeout
        while not self._catch_up():
            if time.monotonic() > deadline:
                raise TransportError(f"not all ranks heard of a failure within {self._timeout:g} s")
            time.sleep(0.002)

    def end(self, error: BaseException | None = None, details: str = "", then: Any = None) -> None:
        """Raises if another rank failed. Otherwise `then` gets each rank's `details`, and may still communicate."""
        try:
            self._control.post("" if error is None else self._described(error), details, "")
            if error is not None:
                self._fail(self._described(error))
            messages = self._wait_for_end()
            if error is None:
                self.raise_failure()
                if then:
                    then({rank: message[1] for rank, message in messages.items()})
        except BaseException as problem:
            if self._control.is_pending or isinstance(problem, TransportError):
                self.broken = f"an earlier call left the ranks out of step: {first_line(problem)}"
                self._control.keep_forever()
            if error is None or not isinstance(problem, Exception):
                raise
        finally:
            with self._state:
                self._failures += bool(self.failure)
                self.owner, self.failure = None, ""
                self._issued.clear()
                self._counts.clear()
            self._turn.release()

    def _meet(self, what: str, details: str, precedence: str, advice: str) -> dict[int, list[str]]:
        """The first round that no rank has withdrawn from."""
        control, start = self._control, time.monotonic()
        while True:
            withdrawn = control.is_pending  # from an earlier call of this rank's
            if not withdrawn:
                previous, self._posted = self._posted, time.monotonic()
                control.post(what, details, precedence)
            try:
                while (messages := control.collect(watchdog.TICK_SECONDS)) is None:
                    reason = self._why_give_up(start, PATIENCE_SECONDS if advice else self._timeout)
                    if reason and time.monotonic() > self._posted + _STUCK_SECONDS and self._decide("withdrawn"):
                        control.keep_forever()
                        raise RanksDiffer(
                            f"rank {self._rank} {what}, but {reason}; {advice or 'all ranks must do this'}"
                        )
            except KeyboardInterrupt:
                self.broken = "an earlier call was interrupted while it waited for the other ranks"
                control.keep_forever()
                raise
            # No rank withdraws from a round that follows the last one closely, so that needs no asking.
            if not withdrawn and (time.monotonic() < previous + _STUCK_SECONDS / 2 or self._decide("held")):
                return dict(zip(self.ranks, messages, strict=True))

    def _decide(self, outcome: str) -> bool:
        """The first rank to name the outcome of the current round decides it."""
        return self._store.compare_set(f"round/{self._control.rounds}", "", outcome) == outcome.encode()

    def _why_give_up(self, start: float, patience: float) -> str:
        """Empty while it is worth waiting. A rank that is merely slow is waited for."""
        waited = time.monotonic() - start
        if waited > patience:
            return f"not all other ranks did so within {patience:g} s"
        mine = self._collectives_since_call()
        for rank in self.ranks if waited > _STUCK_SECONDS else ():
            if self._store.check([f"waits/{rank}"]):
                call, function, theirs = json.loads(self._store.get(f"waits/{rank}"))
                if (
                    call == self._call
                    and function not in ("send", "recv")
                    and any(theirs.get(group, 0) > count for group, count in mine.items())
                ):
                    return f"rank {rank} waits for it in torch.distributed.{function}"
        return ""

    def _collectives_since_call(self) -> dict[str, int]:
        return {group: count - self._baseline.get(group, 0) for group, count in watchdog.collectives_so_far().items()}

    def _confirm(self, what: str, advice: str) -> None:
        key, size, start = f"confirm/{self._failures}/{what}", len(self.ranks), time.monotonic()
        complete = -(-self._store.add(key, 1) // size) * size
        while self._store.add(key, 0) < complete:
            self.raise_failure()
            if (waited := time.monotonic() - start) > PATIENCE_SECONDS:
                raise RanksDiffer(f"rank {self._rank} {what}, but not all other ranks did so; {advice}")
            time.sleep(min(waited / 10, 0.05))

    def _wait_for_end(self) -> dict[int, list[str]]:
        start = time.monotonic()
        while (messages := self._control.collect(0.02 if self.failure else watchdog.TICK_SECONDS)) is None:
            if self.failure:
                self._catch_up()
            else:  # so that a peer can tell if it waits in a collective that this rank will never reach
                self._store.set(f"ended/{self._rank}", json.dumps([self._call, list(self._counts.items())]))
            if time.monotonic() > start + self._timeout:
                raise TransportError(f"not all ranks ended their call within {self._timeout:g} s")
        if failure := self.failure or next((message[0] for message in messages if message[0]), ""):
            self._fail(failure)
            while not self._catch_up():  # on a device, the others have only queued their collectives
                time.sleep(0.002)
        return dict(zip(self.ranks, messages, strict=True))

    def _described(self, error: BaseException) -> str:
        return self.failure or f"rank {self._rank} failed with {first_line(error)}"

    def raise_failure(self) -> None:
        if self.failure:
            raise RankFailed(f"{self.failure}; the call has ended on all ranks")

    def _fail(self, failure: str) -> None:
        """From here on this rank starts no collective, and the others learn which ones it has started."""
        with self._state:
            if not self.failure:
                self.failure = failure
                self._store.set(f"issued/{self._call}/{self._rank}", pickle.dumps((self._counts, self._issued)))
                self._store.set(f"failed/{self._call}", failure)

    def _catch_up(self) -> bool:
        """Take part in what other ranks have started. False until all of them have said what that is."""
        if self._caught_up == self._call:
            return True
        keys = [f"issued/{self._call}/{rank}" for rank in self.ranks]
        if not self._store.check(keys):
            return False
        missing, self._caught_up = {}, self._call
        for rank, report in zip(self.ranks, self._store.multi_get(keys), strict=True):
            counts, issued = pickle.loads(report)
            for number, *entry in reversed(issued):
                counts[number] -= 1
                if rank in self._axes[number][1] and counts[number] >= self._counts[number]:
                    missing[number, counts[number]] = counts.total(), number, *entry
        for _, number, stand_in, description in sorted(missing.values(), key=lambda entry: entry[:2]):
            stand_in(self._axes[number][0](), *description)
        return True

    def _watch(self) -> None:
        """Runs on the watchdog's thread. It leaves the store alone unless something takes long."""
        with self._state:
            if self.owner is not None and not self.failure and time.monotonic() > self._began + watchdog.TICK_SECONDS:
                if self._store.check([f"failed/{self._call}"]):
                    self._fail(self._store.get(f"failed/{self._call}").decode())
                elif self._issued and (rank := self._left_early(self._issued[-1][0])) is not None:
                    self._fail(f"rank {self._rank} still {self._what}, but rank {rank} took another path and is done")
        frame = None if self.owner is not None or self.broken else watchdog.waiting_in()
        if frame is not None and id(frame) == self._seen_in:
            note = self._call, frame.f_code.co_name, self._collectives_since_call()
            self._store.set(f"waits/{self._rank}", json.dumps(note))
        self._seen_in = id(frame)

    def _left_early(self, axis: int) -> int | None:
        for rank in () if self._control.is_pending else self._axes[axis][1]:
            if rank != self._rank and self._store.check([f"ended/{rank}"]):
                call, counts = json.loads(self._store.get(f"ended/{rank}"))
                if (
                    call == self._call
                    and dict(counts).get(axis, 0) < self._counts[axis]
                    and not self._control.is_pending
                ):
                    return rank
        return None


def call_on(axes: Sequence[Any], what: str, advice: str = "") -> contextlib.AbstractContextManager[None]:
    """Simulated ranks, and a single rank, need no agreement."""
    lockstep: Lockstep | None = next((axis.lockstep for axis in axes if axis.lockstep), None)
    return lockstep.call(what, advice) if lockstep else contextlib.nullcontext()


def backward_as_call(run: Callable[[], Any], outputs: Sequence[Any]) -> Any:
    """A backward pass that needs no other rank does not wait for any."""
    if torch._C._current_graph_task_id() != -1:  # it is part of another
        with setting(is_inner_backward, True):
            return run()
    begun = _backward_passes[threading.get_ident()] = list[Lockstep]()
    with contextlib.ExitStack() as stack:
        try:
            return run()
        except Exception:
            for lockstep in _needed_by(outputs) - set(begun):  # the other ranks may be waiting for it to begin
                with contextlib.suppress(RanksDiffer, TransportError):
                    lockstep.begin(_BACKWARD, advice=_SAME_CALLS)
                    begun.append(lockstep)
            raise
        finally:
            del _backward_passes[threading.get_ident()]
            for lockstep in begun:
                stack.push(lambda _, error, __, lockstep=lockstep: lockstep.end(error))


def _needed_by(outputs: Sequence[Any]) -> set[Lockstep]:
    """Those whose forwards have left their mark in this autograd graph."""
    nodes: list[Any] = [output.grad_fn if isinstance(output, torch.Tensor) else output.node for output in outputs]
    seen = set(nodes)
    for node in filter(None, nodes):
        earlier = {source for source, _ in node.next_functions} - seen
        seen |= earlier
        nodes += earlier
    marked = (node.metadata[MARK] for node in seen if node and MARK in node.metadata)
    return {lockstep for lockstep in marked if lockstep.owner != threading.get_ident()}


def serve_calls() -> None:
    """For a thread that runs collectives on behalf of the thread that is in a call."""
    _workers.add(threading.get_ident())


def in_any_call() -> bool:
    return any(lockstep.owner is not None for lockstep in _all)


def _forked() -> None:
    for lockstep in _all:
        lockstep.broken = "this process was forked from a rank, and cannot use its model; use it in the rank itself"
        lockstep.owner = None
        lockstep._control.keep_forever()


os.register_at_fork(after_in_child=_forked)
