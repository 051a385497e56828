"""Count kernel launches, host waits and graph breaks on the CUDA paths, without a GPU."""

import argparse
import contextlib
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._dynamo.utils import counters
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.nn import functional
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import codegen
from benchmarks.gpu.mirror import installed, mirror_transport, mirrored_job
from benchmarks.gpu.models import Models
from benchmarks.reporting import print_table
from codegen.harness.simulation import with_ep_on_tp
from codegen.parallelize import parallelize
from codegen.runtime.install.generated import Generated
from codegen.runtime.install.validation import prepare
from codegen.runtime.kernels import attention, decode
from codegen.runtime.serving import segments
from codegen.runtime.sharding.axis import Axis

_LAYERS = 4
_GPU = "gpu"  # torch's spare device type; a build for the CPU cannot even fake CUDA
_NO_KERNEL = ("empty", "new_empty", "empty_like", "device", "_unsafe_view", "lift_fresh", "promote_types")
_WAITS = ("_local_scalar_dense", "nonzero", "bincount", "masked_select", "equal")
_MATMULS = ("mm", "addmm", "bmm", "_grouped_mm")
LAYOUTS: dict[str, dict[str, Any]] = {
    "tp 2": {"tp": 2},
    "tp 2, sequence parallel": {"tp": 2, "sequence_parallel": True},
    "cp 4, ring": {"cp": 4, "cp_attention": "ring"},
    "cp 4, all_gather": {"cp": 4, "cp_attention": "all_gather"},
    "ep 4": {"ep": 4},
}


class Launches(TorchDispatchMode):
    """Counts each operator that computes as one launch."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self.counts, self._device = Counter[str](), device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.__name__.split(".")[0]
        if name not in _NO_KERNEL and not func.is_view:
            devices = {each.device.type for each in tree_leaves((args, result)) if isinstance(each, torch.Tensor)}
            if self._device in devices:
                crosses = name in ("_to_copy", "copy_") and len(devices) > 1 and not (kwargs or {}).get("non_blocking")
                self.counts.update(launches=1, waits=name in _WAITS or crosses, matmuls=name in _MATMULS)
        return result


@contextlib.contextmanager
def on_fake_gpu(launches: Launches, answer: Callable[[torch.Tensor], Any]) -> Iterator[None]:
    """`answer` makes up the values that the host reads."""

    def tolist(tensor: torch.Tensor) -> Any:
        launches.counts["waits"] += 1
        return answer(tensor)

    with (
        mock.patch.object(FakeTensorMode, "avoid_device_init", True),
        mock.patch.object(FakeTensor, "tolist", tolist),
        mock.patch.object(torch, "_fused_sdp_choice", lambda *_, **__: SDPBackend.CUDNN_ATTENTION.value),
        mock.patch.multiple(attention, _is_right=lambda *_: True, on_device=lambda _: True),
        mock.patch.object(functional, "scaled_dot_product_attention", _cudnn_attention),
        torch.autograd.set_multithreading_enabled(False),
        FakeTensorMode(allow_non_fake_inputs=True),
    ):
        yield


def _cudnn_attention(*tensors: torch.Tensor, is_causal: bool, **_: Any) -> Any:
    """What torch chooses on an H100."""
    return torch.ops.aten._scaled_dot_product_cudnn_attention(*tensors[:3], None, True, 0.0, is_causal)[0]


def step_counts(layout: dict[str, Any], is_limit: bool) -> Counter[str]:
    """Of a training step at full size. It leaves out the loss, whose tensor classes cannot be fake."""
    axis, ranks = next(iter(layout.items()))
    tokens, parts = 4096, ranks if is_limit and axis != "cp" else 1

    def build(device: str) -> Any:
        return Models(device).mixture(parts) if axis == "ep" else Models(device).llama(parts, num_hidden_layers=_LAYERS)

    def answer(table: torch.Tensor) -> list[Any]:
        """Even shards of the sequence, or tokens that go to every rank and are spread evenly over the experts."""
        own = tokens // ranks
        return [own] * ranks if table.dim() == 1 else [[own] * ranks + [own * 8 // 128] * 128] * ranks

    if not is_limit:
        with tempfile.TemporaryDirectory() as parent:
            plan = codegen.freeze(weightless := build("meta"), **layout)
            prepared = prepare(weightless, Generated.read(codegen.emit(plan, Path(parent) / "generated")))
    launches = Launches(_GPU)
    with on_fake_gpu(launches, answer):
        model = build(_GPU)
        if not is_limit:
            axes = {name: Axis(name, 0, mirror_transport(ranks, _GPU), device_type=_GPU) for name in plan.axis_sizes}
            parallelize(model, prepared, with_ep_on_tp(axes["tp"], axes["ep"]) if len(axes) > 1 else axes)
        ids = Models(_GPU).tokens(tokens)
        # transformers leaves a plain causal mask out, unless it sees fake tensors.
        with mock.patch(f"{type(model).__module__}.create_causal_mask", lambda **_: None):
            model.model(ids, use_cache=False)  # tables move to the device once
            launches.counts.clear()
            with launches:
                model.model(ids, use_cache=False).last_hidden_state.sum().backward()
    return launches.counts


def tiny_model(layout: dict[str, Any]) -> Any:
    torch.compiler.reset()
    counters.clear()
    models = Models("cpu", tiny=True)
    return installed(models.mixture() if "ep" in layout else models.llama(), **layout)


def graph_breaks(layout: dict[str, Any]) -> int:
    """Of a compiled training step. Dynamo traces on fake tensors, and the graph then runs on the CPU."""
    with mirrored_job(next(iter(layout.values()))):
        ids = Models("cpu").tokens(64)
        torch.compile(tiny_model(layout), backend="aot_eager")(ids, labels=ids, use_cache=False).loss.backward()
    return sum(counters["graph_break"].values())


def decode_counts(layout: dict[str, Any]) -> list[int]:
    """With the rewrites for a device, and before inductor fuses anything."""
    with (
        mirrored_job(next(iter(layout.values()))),
        mock.patch.object(decode, "_has_own_loops", lambda _: False),
        mock.patch.object(segments, "compile_fx", lambda module, *_, **__: module.forward),
        mock.patch.object(segments.Run, "again", autospec=True, side_effect=segments.Run.again) as again,
        mock.patch("codegen.runtime.transport.cuda_graphs.has_graphs", lambda _: True),
    ):
        codegen.compile_decode(model := tiny_model(layout))
        model.generate(Models("cpu").tokens(8), max_new_tokens=5, min_new_tokens=5)
        with Launches("cpu") as launches, torch.no_grad():
            (run := again.call_args.args[0]).again()
    return [
        sum(counters["graph_break"].values()),
        run.program.segments,
        *map(launches.counts.get, ("matmuls", "waits")),
    ]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    breaks = {title: graph_breaks(layout) for title, layout in LAYOUTS.items()}
    decoding = [[title, *map(str, decode_counts(layout))] for title, layout in LAYOUTS.items() if "cp" not in layout]
    _setup_privateuseone_for_python_backend(_GPU)  # last, as torch then takes it for the accelerator
    getattr(torch, _GPU).get_amp_supported_dtype = lambda: [torch.bfloat16]
    rows = []
    for title, layout in LAYOUTS.items():
        ours, limit = (step_counts(layout, is_limit) for is_limit in (False, True))
        rows.append(
            [title, *(str(side[name]) for name in ("launches", "waits") for side in (ours, limit)), str(breaks[title])]
        )
    print_table(
        [f"Training step, {_LAYERS} layers", "Launches", "the limit's", "Host waits", "the limit's", "Graph breaks"],
        rows,
    )
    print_table(["Decode step, 2 layers", "Graph breaks", "Segments compiled", "Matmuls", "Host waits"], decoding)


if __name__ == "__main__":
    main()
