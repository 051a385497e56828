"""All ranks of a group take the decisions of one of them, whatever each finds in its own file."""

from collections.abc import Mapping, Sequence
from os import environ
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from codegen.plan.errors import first_line
from codegen.runtime.transport.profile import files, hardware
from codegen.runtime.transport.profile.decisions import Decisions, Offer, decide
from codegen.runtime.transport.profile.records import Run, Setup

T = TypeVar("T")

IGNORED = "profile ignored"


class Agreed(NamedTuple):
    """`decisions` are by dtype. `notes` say which file was used, and why any was not."""

    decisions: Mapping[str, Decisions]
    notes: tuple[str, ...]


def from_each(group: ProcessGroup, value: T) -> list[T]:
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values


def agree(group: ProcessGroup, device_type: str, backend: str, transport: str, offers: Mapping[str, Offer]) -> Agreed:
    """The first rank whose file fits decides. Every rank must call this, and all get the same."""
    place, path, problem = hardware.Place("", "unknown hardware"), "", ""
    runs: Sequence[Run] = ()
    try:
        place, file = hardware.place(device_type), files.default_path()
        path, runs = str(file), files.read(file).runs
        if environ.get(files.VARIABLE) and not file.exists():
            problem = f"{IGNORED}: {files.VARIABLE} names {file}, which does not exist"
    except Exception as error:  # whatever it is, the peers are waiting
        problem = f"{IGNORED}: {first_line(error)}"
    members = from_each(group, (place, bool(runs or problem)))
    if not any(found for _, found in members):
        return Agreed({}, ())

    setup = hardware.setup_of([place for place, _ in members], device_type, backend)
    try:
        own = _decided(runs, path, setup, transport, offers) if runs else Agreed({}, (problem,) * bool(problem))
    except Exception as error:  # the peers are waiting here too
        own = Agreed({}, (f"{IGNORED}: {path}: {first_line(error)}",))
    proposals = from_each(group, own)
    leader = next((rank for rank, proposal in enumerate(proposals) if proposal.decisions), 0)
    chosen = proposals[leader]
    if all(proposal == chosen for proposal in proposals):
        return chosen
    ignored = {
        proposal.notes: rank for rank, proposal in reversed(list(enumerate(proposals))) if not proposal.decisions
    }
    notes = [f"{note} (rank {leader}'s, which all ranks follow)" for note in chosen.notes if chosen.decisions]
    notes += sorted(f"{note} (rank {rank})" for found, rank in ignored.items() for note in found)
    return Agreed(chosen.decisions, tuple(notes))


def _decided(runs: Sequence[Run], path: str, setup: Setup, transport: str, offers: Mapping[str, Offer]) -> Agreed:
    fitting = [run for run in runs if (run.setup, run.transport) == (setup, transport)]
    if fitting:
        skews = sorted({skew for run in fitting for skew in run.skewed_by})
        other_threads = sorted({run.compute.threads for run in fitting} - {torch.get_num_threads()})
        skews += [f"{threads} thread(s) a rank, not {torch.get_num_threads()}" for threads in other_threads]
        note = f"profile {path} holds {', '.join(sorted(run.dtype for run in fitting))}"
        note += f", taken with {', '.join(skews)}" if skews else ""
        return Agreed({run.dtype: decide(run, offers) for run in fitting}, (note,))
    if any(run.setup.hardware == setup.hardware for run in runs):
        reason = f"it has nothing on {transport} for {setup}"
    else:
        reason = f"it is of another machine ({'; '.join(runs[-1].setup.hardware)}), not {'; '.join(setup.hardware)}"
    return Agreed({}, (f"{IGNORED}: {path}: {reason}",))
