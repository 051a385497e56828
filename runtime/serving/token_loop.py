"""Greedy search and sampling around a compiled step, with little or no Python from one token to the next.

Tokens are decoded in *stretches*, in which all shapes and addresses stay the same. The first step of a stretch passes
dynamo's guards, and the others replay it: on the CPU from a tape of its kernels, and on CUDA as one graph.
"""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from codegen.plan.errors import RanksDiffer
from codegen.runtime.collectives.generators import generator_for
from codegen.runtime.serving.fixed_cache import ALIGNMENT, FixedCache
from codegen.runtime.serving.generation import GuardedStreamer, any_rank, cache_name, without_streamers
from codegen.runtime.serving.sampler import Sampler
from codegen.runtime.serving.segments import Run, recorded_runs
from codegen.runtime.sharding.installation import record_of
from codegen.runtime.transport import cuda_graphs

logger = logging.getLogger("codegen")

_CAPTURED_STRETCH = 256  # tokens, over which the cost of a capture is spread
_FEWEST_REPLAYS = 4
_MOST_TAPED = 8  # sequences; a tape keeps the activations of all layers


def step(model: Any, token: Tensor, cache: FixedCache, inputs: dict[str, Any], positions: Tensor | None) -> Tensor:
    """What is compiled. It begins and ends with an operator, so a graph that holds both holds all of it."""
    cache.mask.index_fill_(1, cache.position[None], 1)
    prepared = model.prepare_inputs_for_generation(token, next_sequence_length=1, **inputs)
    logits = nn.Module._call_impl(model, **prepared, return_dict=True).logits  # the ranks have agreed on `generate`
    for layer in cache.layers:
        layer.written = 0
    for counter in (cache.position, positions):
        if counter is not None:
            counter.add_(1)
    return logits[:, -1].to(torch.float32, copy=True)


@attrs.frozen
class _Choice:
    """`arrived` is set if the rows are still on their way to the host."""

    logits: Tensor
    scores: Tensor
    rows: Tensor
    arrived: Any = None


class TokenLoop:
    """One call of `generate`, from the prompt on."""

    def __init__(self, model: Any, compiled: Callable[..., Tensor], config: Any, streamer: Any) -> None:
        self._model, self._compiled, self._config, self._streamer = model, compiled, config, streamer
        self._device, self._prefix = model.device, "decoder_" * model.config.is_encoder_decoder
        installation = record_of(model).installation
        self._axes = installation.batch_axes
        self._captures = cuda_graphs.has_graphs(self._device) and all(a.can_be_captured for a in installation.all_axes)
        self._logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        self._is_done = False

    def run(self, prompt: Tensor, processors: Any, criteria: Any, inputs: dict[str, Any]) -> Any:
        model, name = self._model, cache_name(inputs)
        self._sampler = sampler = Sampler(prompt, processors, without_streamers(criteria), self._config, self._axes)
        outputs = model._prefill(prompt, self._config, inputs, is_first_iteration=True)
        inputs = model._update_model_kwargs_for_generation(outputs, inputs, model.config.is_encoder_decoder)
        logits = outputs.logits[:, -1].to(prompt.device, torch.float32, copy=True)
        del outputs
        sampler.make_room(1)
        self._accept(_Choice(logits, *sampler.choose(logits)))
        # Older versions of transformers pick another kernel for the experts here.
        with getattr(model, "_optimize_model_for_decode", contextlib.nullcontext)():
            self._decode(inputs, inputs[name])
        if self._streamer is not None:
            self._streamer.end()
        sequences = sampler.ids[:, : sampler.length].contiguous()
        if not self._config.return_dict_in_generate:
            return sequences
        form = GenerateEncoderDecoderOutput if self._prefix else GenerateDecoderOnlyOutput
        return form(sequences=sequences, scores=sampler.scores, logits=self._logits, **{name: inputs[name]})

    def _decode(self, given: dict[str, Any], cache: Any) -> None:
        sampler, mask_name = self._sampler, f"{self._prefix}attention_mask"
        inputs = _for_one_token(given, f"{self._prefix}position_ids", cache)
        positions, held = inputs.get(f"{self._prefix}position_ids"), int(cache.get_seq_length())
        mask = given.get(mask_name)
        mask = sampler.token.new_ones(len(sampler.token), held) if mask is None else mask[:, :held].to(sampler.token)
        while not self._is_done:
            start, count = sampler.length, self._stretch(held)
            room = count + -(held + count) % ALIGNMENT
            sampler.make_room(count)
            mask = inputs[mask_name] = functional.pad(mask[:, :held], (0, room))
            fixed = FixedCache(cache, held, mask)
            try:
                self._run_stretch(fixed, (self._model, sampler.token, fixed, inputs, positions), start + count)
            finally:
                fixed.restore(held := held + sampler.length - start)

    def _stretch(self, held: int) -> int:
        """Its tokens. Attention reads its places from the start, and a longer cache takes longer to copy."""
        sampler, most = self._sampler, max(_CAPTURED_STRETCH if self._captures else 1, held // 16)
        stops = [sampler.limit, *(sampler.thresholds if self._captures else ())]
        return min(most + -(held + most) % ALIGNMENT, *(at - sampler.length for at in stops if at > sampler.length))

    def _run_stretch(self, cache: FixedCache, arguments: tuple[Any, ...], stop: int) -> None:
        """The ranks agree on how to go on, since each way communicates differently."""
        sampler, run, replays, captures = self._sampler, None, False, self._captures
        while not self._is_done and sampler.length < stop:
            logits, run = (self._replayed(run, captures), run) if run and replays else self._guarded(arguments, run)
            self._accept(_Choice(logits, *sampler.choose(logits)))
            captures = captures and stop - sampler.length >= _FEWEST_REPLAYS and not self._is_done
            if replays and not captures:
                continue
            waits = run.program.host_waits if run else None
            flags = [not (run and run.program.is_steady), waits is None, bool(waits), not sampler.is_replayable]
            changes, is_untried, waits_for_host, needs_host = any_rank(self._axes, _on_host(flags)).tolist()
            replays, captures = not changes, captures and not waits_for_host
            if run and replays and captures and not is_untried:
                self._replay_graph(run, stop, not needs_host, cache.can_step_back)

    def _guarded(self, arguments: tuple[Any, ...], last: Run | None) -> tuple[Tensor, Run | None]:
        """Also returns the step's run, if it is one graph that has no other effect."""
        with recorded_runs() as runs:
            logits = self._compiled(*arguments)
        if len(runs) != 1 or len(runs[0].results) != 1 or runs[0].results[0] is not logits:
            return logits, None
        runs[0].program.is_steady |= last is not None and runs[0].repeats(last)
        return logits, runs[0]

    def _replayed(self, run: Run, probes: bool) -> Tensor:
        """With `probes`, it finds out once whether a CUDA graph can hold the step."""
        logits: Tensor
        if not probes or run.program.host_waits is not None:
            is_small = len(self._sampler.token) <= _MOST_TAPED
            (logits,) = run.again(from_tape=is_small and not cuda_graphs.has_graphs(self._device))
            return logits
        with cuda_graphs.host_waits() as places:
            (logits,) = run.again()
        if any(isinstance(each, Tensor) and each.device != logits.device for each in run.arguments):
            places.append("a tensor that is not on the device")
        if places:
            logger.warning("the decode step runs without a CUDA graph, as it needs the host at %s", places[0])
        run.program.host_waits = places
        return logits

    def _replay_graph(self, run: Run, stop: int, holds_sampler: bool, can_step_back: bool) -> None:
        sampler = self._sampler

        def work() -> tuple[Tensor, ...]:
            (logits,) = run.again()
            return (logits, *sampler.choose(logits)) if holds_sampler else (logits,)

        with cuda_graphs.captured(work, self._device) as replay:
            any_rank(self._axes, _on_host([False]))  # a rank that failed to capture could not join a replay
            if holds_sampler and can_step_back:
                self._run_ahead(replay, stop)
            while not self._is_done and sampler.length < stop:
                logits, *chosen = (each.clone() for each in replay())
                self._accept(_Choice(logits, *(chosen or sampler.choose(logits))))

    def _run_ahead(self, replay: Callable[[], tuple[Tensor, ...]], stop: int) -> None:
        """Each step is queued before the host sees the last one's token, so the device never waits."""
        generator, keeps, last = generator_for(self._device), self._config.return_dict_in_generate, None
        for _ in range(stop - self._sampler.length):
            state = generator.get_state()
            logits, scores, rows = replay()
            logits, scores = (each.clone() if keeps else each for each in (logits, scores))
            choice = _Choice(logits, scores, *cuda_graphs.to_host(rows))
            if last:
                self._accept(last)
            if self._is_done:  # one process would not have taken this step
                choice.arrived.synchronize()
                generator.set_state(state)
                return
            last = choice
        assert last
        self._accept(last)

    def _accept(self, choice: _Choice) -> None:
        sampler = self._sampler
        if choice.arrived is not None:
            choice.arrived.synchronize()
        rows, batch = choice.rows.tolist(), len(sampler.token)
        if any(row[:-1] != rows[0][:-1] for row in rows):
            raise RanksDiffer("the ranks chose different tokens; give all of them the same logits processors")
        sampler.length += 1
        self._is_done = sampler.length >= sampler.limit or not any(rows[0][batch:-1]) or any(row[-1] for row in rows)
        if self._logits is not None:
            self._logits += (choice.logits,)
        if sampler.scores is not None:
            sampler.scores += (choice.scores,)
        if self._streamer is not None:
            self._streamer.put(_on_host(rows[0][:batch]))
        if isinstance(self._streamer, GuardedStreamer) and self._streamer.error:
            sampler.has_failed.fill_(1)  # the others may have queued their next step, and learn of this from its rows


def _for_one_token(inputs: dict[str, Any], positions: str, cache: Any) -> dict[str, Any]:
    """With only the last of what there is one of for each token. An encoder's length is left free."""
    by_token = (positions, "token_type_ids", "mm_token_type_ids")
    last = {name: inputs[name][..., -1:] for name in by_token if inputs.get(name) is not None}
    if hasattr(cache, "cross_attention_cache"):
        for tensor in (inputs["encoder_outputs"][0], inputs.get("attention_mask")):
            if tensor is not None:
                torch._dynamo.maybe_mark_dynamic(tensor, 1)
        for layer in cache.cross_attention_cache.layers:
            for tensor in (layer.keys, layer.values) if layer.is_initialized else ():
                torch._dynamo.maybe_mark_dynamic(tensor, 2)
    return inputs | {name: each.clone(memory_format=torch.contiguous_format) for name, each in last.items()}


def _on_host(values: list[Any]) -> Tensor:
    return torch.tensor(values, device="cpu")
