"""All ranks of a group take the decisions of one of them, whatever each finds in its own file."""

from collections.abc import Callable, Mapping, Sequence
from os import environ
from typing import Any, NamedTuple

import torch

from codegen.plan.errors import first_line
from codegen.runtime.transport.profile import files, hardware
from codegen.runtime.transport.profile.decisions import Decisions, Offer, decide
from codegen.runtime.transport.profile.records import Run, Setup

IGNORED = "profile ignored"


class Agreed(NamedTuple):
    """`decisions` are by dtype. `notes` say which file was used, and why any was not."""

    decisions: Mapping[str, Decisions]
    notes: tuple[str, ...]


def agree(
    gather: Callable[[Any], list[Any]], device_type: str, backend: str, transport: str, offers: Mapping[str, Offer]
) -> Agreed:
    """The first rank whose file fits decides. `gather` gives every rank's value, so all must call this."""
    place, path, problem = hardware.Place("", "unknown hardware"), "", ""
    runs: Sequence[Run] = ()
    try:
        place, file = hardware.place(device_type), files.default_path()
        path, runs = str(file), files.read(file).runs
        if environ.get(files.VARIABLE) and not file.exists():
            problem = f"{IGNORED}: {files.VARIABLE} names {file}, which does not exist"
    except Exception as error:  # whatever it is, the peers are waiting
        problem = f"{IGNORED}: {first_line(error)}"
    setup = hardware.setup_of(gather(place), device_type, backend)
    try:
        own = _decided(runs, path, setup, transport, offers) if runs else Agreed({}, (problem,) * bool(problem))
    except Exception as error:  # the peers are waiting here too
        own = Agreed({}, (f"{IGNORED}: {path}: {first_line(error)}",))
    proposals: list[Agreed] = gather(own)
    leader = next((rank for rank, proposal in enumerate(proposals) if proposal.decisions), 0)
    chosen = proposals[leader]
    if all(proposal == chosen for proposal in proposals):
        return chosen
    ignored = {other.notes: proposals.index(other) for other in proposals if not other.decisions}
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
