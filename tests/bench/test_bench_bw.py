"""`bench-bw`: its flags, its refusals, how it times, and what it prints and writes."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from profiles import HERE, OFFERS, run_of, saved

from codegen import PlanError
from codegen.bench import compute, links, offload, passes, timing
from codegen.bench import job as bench
from codegen.bench.timing import Pass, Side
from codegen.cli import bench_bw_report, main
from codegen.runtime.transport.profile import files, hardware
from codegen.runtime.transport.profile.decisions import decide
from codegen.runtime.transport.profile.records import Offload, Pair, Profile

CPU = torch.device("cpu")


def status_of(*arguments):
    try:
        return main(["bench-bw", *map(str, arguments)])
    except SystemExit as stop:
        return stop.code


@pytest.fixture
def canned():
    """Stands in for the ranks."""
    run = run_of((1, 6, 6, None))
    measured = bench.Measured(Profile(1, (run,)), [decide(run, OFFERS)], [])
    with mock.patch.object(bench, "on_local_ranks", return_value=measured) as ranks:
        yield ranks


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--bytes", 1048575], "at least 1 MiB"),
        (["--bytes", "lots"], "expected a size"),
        (["--bytes", "99999GiB"], "lower --bytes"),
        (["--reps", 0], "at least 1"),
        (["--ranks", -2], "at least 1"),
        (["--threshold", "nan"], "above 0"),
        (["--dtype", "int8"], "invalid choice"),
        (["--out", "."], "is a folder"),
        (["--out", "one/"], "such as one/profile.json"),
        (["--out", "one/."], "such as one/profile.json"),
        (["--out", "loop"], "cannot write"),
        (["--out", __file__], "left as it is"),
        (["--out", f"{__file__}/profile.json"], "cannot write"),
    ],
)
def test_bad_flags_are_refused_before_any_rank_starts(canned, capsys, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loop").symlink_to("loop")
    assert status_of(*arguments, "--allow-debug-build") == 2
    assert message in capsys.readouterr().err and not canned.called


def test_a_folder_in_the_environment_is_refused_too(canned, capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("CODEGEN_PROFILE", f"{tmp_path}/one/")
    assert status_of("--allow-debug-build") == 2
    assert "is a folder" in capsys.readouterr().err and not os.listdir(tmp_path)


def test_a_refusal_needs_no_torch():
    script = "import sys; from codegen.cli import main; print(main(['bench-bw']), 'torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-X", "dev", "-c", script], capture_output=True, text=True)
    assert result.stdout == "2 False\n" and "debug allocator" in result.stderr


@pytest.mark.parametrize(
    ("setting", "name"),
    [
        (mock.patch.dict(os.environ, TORCH_DISTRIBUTED_DEBUG="detail"), "TORCH_DISTRIBUTED_DEBUG=DETAIL"),
        (mock.patch.dict(os.environ, COVERAGE_PROCESS_START=".coveragerc"), "coverage"),
        (mock.patch("sys.gettrace", lambda: print), "a tracer or profiler"),
        (mock.patch("sys.gettotalrefcount", int, create=True), "a debug build of Python"),
        (mock.patch("torch.version.debug", True), "a debug build of torch"),
    ],
)
def test_a_skewing_setting_is_refused_unless_allowed(canned, capsys, setting, name):
    with setting:
        assert status_of("--dry-run") == 2 and not canned.called
        assert name in capsys.readouterr().err
        assert status_of("--dry-run", "--allow-debug-build") == 0
    assert name in canned.call_args.args[0].skews


def test_only_a_real_run_writes(canned, capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    flags = "--bytes", "1.5MiB", "--dtype", "bf16", "--reps", 7, "--ranks", 3, "--allow-debug-build"
    assert status_of(*flags, "--dry-run", "--json") == 0 and not os.listdir(tmp_path)
    settings, size, _ = canned.call_args.args
    assert (settings.largest, settings.dtype, settings.reps, size) == (3 << 19, "bfloat16", 7, 3)
    last = json.loads(capsys.readouterr().out)["runs"][0]["samples"][-1]
    assert (last["contended"], last["share"], last["chosen"]) == (None, None, False)

    saved(files.default_path(), run_of(dtype="float16"))
    assert status_of(*flags) == 0
    assert [run.dtype for run in files.read(files.default_path()).runs] == ["float16", "float32"]
    assert "null" not in files.default_path().read_text()
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["reduce_scatter+all_gather", "64", "KiB", "9,362.3", "0.00700", "10.0", *"----"] in rows
    assert ["-"] * 6 in rows  # no experts were offloaded

    assert status_of(*flags, "--out", tmp_path / "a b.json") == 0
    assert f"CODEGEN_PROFILE='{tmp_path}/a b.json'" in capsys.readouterr().out


def test_the_offload_row(capsys):
    run, experts = run_of(), Offload(HERE, "float32", Pair(2e10, 9e10), Pair(1e10, 3e10), 2)
    bench_bw_report.show(Profile(1, (run,), (experts,)), [decide(run, OFFERS)], [])
    assert capsys.readouterr().out.split()[-9:] == "20.0 90.0 10.0 30.0 25.0% hybrid at --threshold 2".split()


def test_sizes_end_at_the_largest():
    assert links.message_sizes(1 << 20) == [1 << power for power in (10, 12, 14, 16, 18, 20)]
    assert links.message_sizes((1 << 20) + 2)[-2:] == [1 << 18, (1 << 20) + 2]
    assert links.message_sizes(2 << 20)[-2:] == [1 << 20, 2 << 20]


def test_the_matmul_streams_more_than_all_last_level_caches(tmp_path):
    for cpu, index, level, shared, size in [(c, *i) for c in range(4) for i in ((0, 2, c, 512), (1, 3, c // 2, 98304))]:
        (folder := tmp_path / f"cpu{cpu}/cache/index{index}").mkdir(parents=True)
        for name, text in (("level", level), ("shared_cpu_list", shared), ("size", f"{size}K")):
            (folder / name).write_text(f"{text}\n")
    assert hardware.last_level_cache_bytes(tmp_path) == 192 << 20
    assert hardware.last_level_cache_bytes(tmp_path / "nothing") is None
    with mock.patch.object(hardware, "last_level_cache_bytes", return_value=33 << 20):
        side = compute.streaming(CPU, torch.float32, int)
    with mock.patch("torch.nn.functional.linear", lambda token, weight: weight.data_ptr()):
        assert len({side.step() for _ in range(99)}) * side.bytes >= 66 << 20


def test_each_side_of_a_pair_runs_while_the_other_does():
    computed, second = threading.Semaphore(0), mock.Mock(seconds=lambda work: (work(), 1.0)[1])
    link = Side(lambda: computed.acquire(timeout=30) or pytest.fail("no compute meanwhile"), 100, second)
    matmul = Side(mock.Mock(side_effect=computed.release), 7, second)
    with ThreadPoolExecutor(1) as worker:
        assert timing.contended(link, 5, matmul, worker) == Pass(500, 7 * matmul.step.call_count)
    finished = mock.Mock(**{"submit.return_value.result.return_value": Pass(9)})
    assert timing.contended(link, 5, matmul, finished) == Pass(9, None)


def scripted_passes():
    probes, side = [Pass(1, 1)] * 2, Side(int, 1, timing.HostClock())
    script = [[Pass(9, 1), Pass(5, 4), Pass(8, 8)], [Pass(9, 2), Pass(4, 6), Pass(7, None)]][dist.get_rank()]
    repeat = passes.Passes(dist.group.WORLD, 3, None)
    with mock.patch.multiple(
        timing,
        alone=mock.Mock(side_effect=probes + script),
        contended=mock.Mock(side_effect=probes + script + probes + script[2:] * 3),
    ):
        return repeat.alone([side]), repeat.contended([side], side), repeat.contended([side], side)


def test_the_best_pass_of_the_slowest_rank_counts(ranks):
    assert ranks(2).run(scripted_passes) == [([9], [Pair(4, 4)], [None])] * 2


def test_device_time_comes_from_events_on_the_clocks_stream():
    with mock.patch.object(torch, "cuda", mock.MagicMock()) as cuda:
        cuda.Event.side_effect = cuda.start, cuda.end
        cuda.start.elapsed_time.return_value = 250.0
        assert timing.clock_for(torch.device("cuda", 1)).seconds(cuda.work) == 0.25
    order = [name for name, _, _ in cuda.mock_calls if name.startswith(("start", "end", "work", "stream()"))]
    assert order[:5] == ["stream().__enter__", "start.record", "work", "end.record", "stream().__exit__"]
    assert order[5:] == ["end.synchronize", "start.elapsed_time"]
    assert cuda.Event.call_args_list == [mock.call(enable_timing=True)] * 2


@pytest.mark.parametrize(
    ("asked", "cards", "device", "backend"),
    [
        (None, [2, 2, 2, 2], "cuda:1", "nccl"),
        (None, [1, 1, 1, 1], "cuda:0", "gloo"),
        (None, [2, 2, 0, 0], "cpu", "gloo"),
        ("cpu", [2, 2, 2, 2], "cpu", "gloo"),
    ],
)
def test_ranks_that_share_a_card_use_gloo(asked, cards, device, backend):
    assert bench.placement(asked, list("aabb"), cards, 3) == (torch.device(device), backend)


def measured_briefly():
    settings = bench.Settings(1 << 20, 1, "bfloat16", 1.0, "cpu", allow_skews=True)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(links, "message_sizes", lambda largest: [largest]))
        stack.enter_context(mock.patch.object(passes, "_CONTENDED_SECONDS", 0.005))
        for module in (compute, offload):
            stack.enter_context(mock.patch.multiple(module, _PASS_SECONDS=0.005, streamed_bytes=lambda _: 8 << 20))
        repeat = passes.Passes(dist.group.WORLD, 1, stack.enter_context(ThreadPoolExecutor(1)))
        return bench.measure(settings, str), offload.measure_offload(repeat, 1 << 20, CPU, torch.float32, int)


def test_every_algorithm_of_both_transports_is_measured(ranks, tmp_path):
    first, second = ranks(2).run(measured_briefly)
    assert first == second
    profile = first[0].profile
    assert [(run.setup, run.dtype, run.transport, len(run.samples)) for run in profile.runs] == [
        (HERE, "bfloat16", "shared_memory", 7),
        (HERE, "bfloat16", "gloo", 9),
    ]
    assert [each.tokens for each in profile.runs[0].compute.few_tokens] == [1, 2, 4, 16, 64] * 2
    assert files.read(saved(tmp_path / "profile.json", *profile.runs)) == profile


def refusals(folder):
    found = []
    for debug, device, out in (("DETAIL", None, None), ("OFF", "cuda", None), ("OFF", None, folder)):
        settings = bench.Settings(1 << 20, 1, "float32", 1.0, device, out, allow_skews=debug == "OFF")
        with (
            mock.patch.dict(os.environ, TORCH_DISTRIBUTED_DEBUG=debug if dist.get_rank() else "OFF"),
            mock.patch("torch.cuda.device_count", lambda: 1 - dist.get_rank()),
            pytest.raises(PlanError) as refusal,
        ):
            bench.measure(settings, str)
        found.append(str(refusal.value))
    return found


def test_one_ranks_refusal_stops_all(ranks, tmp_path):
    for debug, device, out in ranks(2).run(refusals, tmp_path):
        assert "DETAIL" in debug and "rank 1 sees none" in device and "is a folder" in out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "flags", "size"),
    [
        ([], ["--ranks=1"], 1),
        (
            [
                "-m",
                "torch.distributed.run",
                "--nproc-per-node=3",
                "--rdzv-backend=c10d",
                "--rdzv-endpoint=127.0.0.1:0",
                "--local-addr=127.0.0.1",
            ],
            [],
            3,
        ),
    ],
)
def test_the_command(tmp_path, launcher, flags, size):
    out = tmp_path / "profile.json"
    command = [sys.executable, *launcher, "-m", "codegen", "bench-bw", "--bytes=1MiB", "--reps=1", "--json", *flags]
    result = subprocess.run([*command, f"--out={out}"], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert {run.setup.group_size for run in files.read(out).runs} == {size}
    assert len(json.loads(result.stdout)["runs"]) == len(files.read(out).runs)
