"""The profile's file, what follows from its figures, and how install uses it."""

import json
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import TestCase, mock

import attrs
import hand_written_models as toys
import pytest
import torch
import torch.distributed as dist
from folders import DATA
from hand_written import emitted, floats, installed, plan, seeded
from profiles import DIRECT, HERE, OFFERS, SIZES, TWO_STEPS, run_of, saved

from codegen import PlanError
from codegen.runtime.transport import open_transport
from codegen.runtime.transport.channel import Channel
from codegen.runtime.transport.profile import files
from codegen.runtime.transport.profile.decisions import BySize, Offer, Overlap, decide, predict_seconds
from codegen.runtime.transport.profile.records import Offload, Pair, Profile, Sample, Setup

STORED = DATA / "profile_v1.json"


@pytest.mark.parametrize(
    ("two_steps", "expected"),
    [
        ((1, 1, 6, 6), f"{DIRECT} up to 8 KiB, {TWO_STEPS} above"),
        ((1, 6, 6, None), f"{DIRECT} up to 2 KiB, {TWO_STEPS} up to 32 KiB, {DIRECT} above"),
        ((4.9, 4.9, 4.9, 4.9), DIRECT),  # within the margin
        ((1, 6, 1, 6), DIRECT),  # at no two neighbouring sizes
    ],
)
def test_the_contended_link_chooses_the_algorithm(two_steps, expected):
    assert str(decide(run_of(two_steps), OFFERS).algorithms["all_reduce"]) == expected


def test_an_algorithm_that_is_clearly_slower_alone_is_not_chosen():
    run = run_of((6, 6, 6, 6))
    samples = tuple(attrs.evolve(s, link=6e6) if s.algorithm == TWO_STEPS else s for s in run.samples)
    assert str(decide(run, OFFERS).algorithms["all_reduce"]) == TWO_STEPS
    assert str(decide(attrs.evolve(run, samples=samples), OFFERS).algorithms["all_reduce"]) == DIRECT


def test_an_algorithm_that_this_release_lacks_is_passed_over():
    offers = {"all_reduce": Offer((DIRECT,), BySize((DIRECT,))), "broadcast": Offer(("copy",), BySize(("copy",)))}
    assert decide(run_of((6, 6, 6, 6)), offers).algorithms == {"all_reduce": BySize((DIRECT,))}


@pytest.mark.parametrize(
    ("compute", "handoff", "pays"),
    [
        ((5, 5, 5, 5), 1e-5, [False] * 4),  # each side has half of the machine
        ((9, 9, 9, 9), 1e-5, [True] * 4),
        ((9, 9, 9, 9), 2e-4, [False, False, True, True]),
        ((5, 9, 5, 7), 1e-5, [False] * 4),
    ],
)
def test_overlap_must_clearly_beat_one_after_the_other(compute, handoff, pays):
    overlap = decide(run_of(compute=compute, handoff_seconds=handoff), OFFERS).overlap
    assert [overlap.at(size).pays for size in SIZES] == pays
    assert [overlap.at(size).share for size in SIZES] == [4e6 / (4e6 + rate * 1e9) for rate in compute]


def test_predictions_pass_through_the_samples():
    samples = Sample("all_reduce", "a", 1000, 1e6), Sample("all_reduce", "a", 3000, 1.5e6)
    run = run_of(samples=(*samples, Sample("all_reduce", "b", 3000, 1e6)))
    seconds = [predict_seconds(run, "all_reduce", size) for size in (0, 1000, 2000, 3000, 6000)]
    assert seconds == pytest.approx([1e-3, 1e-3, 1.5e-3, 2e-3, 4e-3])
    assert predict_seconds(run, "all_reduce", 3000, "b") == pytest.approx(3e-3)
    with pytest.raises(PlanError, match="has no broadcast"):
        predict_seconds(run, "broadcast", 1)


@pytest.mark.parametrize("sides", [(1.0,), (1.0, None), (None, 1.0), (0.0, 1.0), (1.0, float("nan"))])
def test_a_pair_has_both_sides(sides):
    with pytest.raises((TypeError, PlanError)):
        Pair(*sides)


def test_the_verdict_comes_from_the_contended_pair():
    offloads = [Offload(HERE, "bfloat16", Pair(20, 90), Pair(10, 30), threshold) for threshold in (2.9, 3)]
    assert [(one.verdict, one.contended.share) for one in offloads] == [("hybrid", 0.25), ("offload", 0.25)]


def test_a_stored_profile_of_the_first_format_opens():
    profile = files.read(STORED)
    assert [(run.dtype, run.transport) for run in profile.runs] == [("float32", "shared_memory"), ("float32", "gloo")]
    first = json.loads(STORED.read_text())["runs"][0]["samples"][0]
    assert predict_seconds(profile.runs[0], "all_reduce", 1024, DIRECT) == 1024 / first["link"]
    assert decide(profile.runs[0], OFFERS).algorithms["all_reduce"].at(2048) == DIRECT


def test_an_update_keeps_all_that_it_did_not_measure(tmp_path):
    others = [
        run_of(dtype="bfloat16"),
        run_of(transport="gloo"),
        run_of(setup=attrs.evolve(HERE, group_size=4)),
        run_of(setup=Setup(("another",), 1, "cpu", "gloo", 2)),
    ]
    path, link = tmp_path / "new folder" / "profile.json", tmp_path / "link"
    offload = Offload(HERE, "bfloat16", Pair(2, 9), Pair(1, 3), 1)
    files.update(path, Profile(1, (run_of(),), (offload,)))
    path.chmod(0o640)
    link.symlink_to(path)
    with ThreadPoolExecutor(5) as writers:
        list(writers.map(lambda run: saved(link, run), [*others, run_of((6, 6, 6, 6))]))
    profile = files.read(path)
    assert (set(profile.runs), profile.offloads) == ({*others, run_of((6, 6, 6, 6))}, (offload,))
    assert link.is_symlink() and os.listdir(path.parent) == [path.name] and path.stat().st_mode & 0o777 == 0o640


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = saved(tmp_path / "profile.json", run_of())
    with mock.patch("os.fsync", side_effect=OSError("disk full")), pytest.raises(OSError, match="disk full"):
        saved(path, run_of(dtype="bfloat16"))
    assert files.read(path).runs == (run_of(),) and os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:99], "not JSON"),
        (lambda text: '{"param_plan": {}}', "is not a profile"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "upgrade parallel-codegen"),
        (lambda text: text.replace('"compute": 1000000000.0, ', "", 1), r"contended.compute: this key is required"),
        (lambda text: text.replace('"link": 8000000.0', '"link": 0', 1), "link must be above 0"),
        (lambda text: text.replace('"group_size": 2', '"group_size": 0', 1), "group_size must be above 0"),
    ],
)
def test_a_file_that_cannot_be_read_is_never_overwritten(tmp_path, change, message):
    path = saved(tmp_path / "profile.json", run_of())
    path.write_text(text := change(path.read_text()))
    for action in (files.read, files.check_updatable, lambda path: saved(path, run_of())):
        with pytest.raises(PlanError, match=message):
            action(path)
    assert path.read_text() == text


def test_the_default_place_is_the_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert files.default_path() == tmp_path / "parallel-codegen" / "profile.json"


def opened_with(paths):
    with mock.patch.dict(os.environ, CODEGEN_PROFILE=str(paths[dist.get_rank()])):
        transport = open_transport(dist.group.WORLD, "cpu")
    assert transport.all_reduce.run(torch.ones(9000)).eq(2).all()
    choices = [transport.all_reduce.choice.at(dtype, 36000) for dtype in (torch.float32, torch.bfloat16)]
    assert transport.overlap(torch.bfloat16, 36000) == Overlap(False, None)
    return choices, transport.overlap(torch.float32, 36000).pays, "\n".join(transport.profile_notes)


@pytest.mark.parametrize(
    ("names", "tuned", "note"),
    [
        (("tuned", "tuned"), True, "tuned holds float32"),
        (("tuned", "plain"), True, "rank 0's, which all ranks follow"),
        (("plain", "tuned"), False, "rank 0's, which all ranks follow"),
        (("missing", "tuned"), True, "missing, which does not exist (rank 0)"),
        (("tuned", "damaged"), True, "not JSON"),
        (("foreign", "foreign"), False, "it is of another machine (a toaster)"),
        (("larger", "larger"), False, "nothing on shared_memory for 2 cpu ranks over gloo"),
        (("absurd", "plain"), False, "too large"),
        (("threaded", "threaded"), True, "taken with 99 thread(s) a rank, not"),
        (("damaged", "."), False, "is not a file (rank 1)"),
    ],
)
def test_ranks_agree_whatever_their_files_hold(ranks, tmp_path, names, tuned, note):
    fast = run_of((1, 1, 6, 6), (9, 9, 9, 9))
    saved(tmp_path / "tuned", fast)
    saved(tmp_path / "plain", run_of())
    saved(tmp_path / "foreign", attrs.evolve(fast, setup=attrs.evolve(HERE, hardware=("a toaster",))))
    saved(tmp_path / "larger", attrs.evolve(fast, setup=attrs.evolve(HERE, group_size=4)))
    saved(tmp_path / "threaded", attrs.evolve(fast, compute=attrs.evolve(fast.compute, threads=99)))
    (tmp_path / "absurd").write_text((tmp_path / "tuned").read_text().replace(": 65536", f": {10**400}"))
    (tmp_path / "damaged").write_text("{")
    first, second = ranks(2).run(opened_with, [tmp_path / name for name in names])
    assert first == second
    assert first[:2] == ([TWO_STEPS if tuned else DIRECT, DIRECT], tuned) and note in first[2]


def step_with(folder, profile, dtype=torch.float32):
    calls = []

    def barrier(channel, call, real=Channel.barrier):
        calls.append(call)
        real(channel, call)

    with mock.patch.dict(os.environ, CODEGEN_PROFILE=str(profile)), TestCase().assertLogs("codegen", "DEBUG") as logs:
        model, report = installed(seeded(toys.Stack).to(dtype), folder)
        with mock.patch.object(Channel, "barrier", barrier):
            outputs = [model.eval()(floats(rows, 7, 5).to(dtype)).tolist() for rows in (1, 300)]
    warned = [record.getMessage() for record in logs.records if record.levelno == logging.WARNING]
    two_steps = {b"[300, " in call for call in calls if b"in two steps" in call}
    return outputs, str(report), "\n".join(logs.output), two_steps, [line for line in warned if "profile" in line]


def test_install_runs_and_names_what_was_measured(ranks, tmp_path):
    folder = emitted(plan(toys.stack("R")), tmp_path)
    code = {path: path.read_bytes() for path in Path(folder).glob("*.*")}
    profile = saved(tmp_path / "profile.json", run_of((1, 1, 6, 6)))
    foreign = saved(tmp_path / "foreign.json", run_of(setup=attrs.evolve(HERE, hardware=("a toaster",))))
    default = f"all_reduce via shared_memory/{DIRECT} on tp=2 (default)"

    plain, lines, _, two_steps, warned = ranks(2).run(step_with, folder, "")[0]
    assert default in lines and "measured" not in lines and not two_steps and not warned

    tuned, lines, log, two_steps, warned = ranks(2).run(step_with, folder, profile)[0]
    assert f"shared_memory/{DIRECT} up to 8 KiB, {TWO_STEPS} above on tp=2 (measured for float32)" in lines
    assert f"first all_reduce via shared_memory/{TWO_STEPS} on tp=2 (measured for float32), torch.float32[300" in log
    assert tuned == plain and two_steps == {True} and default not in lines and not warned

    _, lines, _, two_steps, _ = ranks(2).run(step_with, folder, profile, torch.bfloat16)[0]
    assert default in lines and not two_steps

    _, lines, _, _, warned = ranks(2).run(step_with, folder, foreign)[0]
    assert default in lines and ["another machine" in line for line in warned] == [True]
    assert code and code == {path: path.read_bytes() for path in code}
