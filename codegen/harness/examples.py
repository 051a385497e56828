"""Small inputs for a model: the user's own, those that a plan recorded, or a guess from the model."""

import inspect
import itertools
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from codegen.plan.errors import PlanError
from codegen.plan.records import Example, ExampleInput, Plan
from codegen.runtime.collectives.containers import map_tensors, tensors_in
from codegen.runtime.install.model_checks import config_settings
from codegen.runtime.parallel.context.tokens import zigzag
from codegen.runtime.sharding.modules import is_transformer

# By argument name. A name of digits is a position.
Inputs = dict[str, Any]

ADVICE = "pass example_inputs that the model accepts, or on the command line name a factory that returns them"
_BATCH, _LENGTH = 2, 7
_MOST_RUNS, _IGNORED_LABEL = 256, -100
_PLACEHOLDER = re.compile(r"(?!bos_|eos_|pad_|sep_|decoder_start_)\w+_token_(id|index)")


def call(model: nn.Module, inputs: Inputs) -> Any:
    args = [inputs[name] for name in sorted(filter(str.isdecimal, inputs), key=int)]
    return model(*args, **{name: value for name, value in inputs.items() if not name.isdecimal()})


def named(example_inputs: Any) -> Inputs:
    """From a mapping of keywords, a tuple of arguments, or one argument."""
    if isinstance(example_inputs, Mapping):
        return dict(example_inputs)
    values = example_inputs if isinstance(example_inputs, tuple | list) else (example_inputs,)
    return {str(position): value for position, value in enumerate(values)}


def describe(inputs: Inputs, model: nn.Module) -> Example:
    """For a plan. It is empty if some input is neither a tensor nor a plain value."""
    tensors, plain = {}, {}
    for name, value in inputs.items():
        if isinstance(value, Tensor):
            integers = not value.is_floating_point() and value.numel() and not value.is_meta
            low, high = (int(value.min()), int(value.max())) if integers else (None, None)
            runs = _runs(name, value, model) if integers and is_transformer(model) and not name.isdecimal() else ()
            tensors[name] = ExampleInput(tuple(value.shape), str(value.dtype).removeprefix("torch."), low, high, runs)
        elif isinstance(value, int | float | str | None):
            plain[name] = value
        else:
            return Example()
    return Example(tensors, plain)


def _runs(name: str, tensor: Tensor, model: nn.Module) -> tuple[tuple[int | None, int], ...]:
    """A plan is committed, so of a text it keeps only the places of images and the like."""
    values: list[int | None] = [*tensor.flatten().long().tolist()]
    if is_text(name):
        kept = {_IGNORED_LABEL, *_placeholders(model)}
        values = [value if value in kept else None for value in values]
    runs = tuple((value, len([*run])) for value, run in itertools.groupby(values))
    return runs if len(runs) <= _MOST_RUNS and any(value is not None for value, _ in runs) else ()


def is_text(name: str) -> bool:
    return name.endswith(("input_ids", "labels"))


def _placeholders(model: nn.Module) -> set[int]:
    """The tokens that stand for a part of another input, or that mark one."""
    settings = config_settings(model).items()
    return {value for key, value in settings if type(value) is int and _PLACEHOLDER.fullmatch(key)}


def has_layout(inputs: Mapping[str, ExampleInput]) -> bool:
    """Whether the integers say where the floats belong, so that neither can change alone."""
    return any(is_text(name) and spec.runs for name, spec in inputs.items()) and any(
        spec.low is None for spec in inputs.values()
    )


def for_plan(model: nn.Module, plan: Plan, given: Any = None) -> Inputs | None:
    """A factory's `given` inputs, or else those that the plan recorded, or else a guess."""
    if given is not None:
        return _lengthened(named(given), plan.parallel_dims.cp_size)
    specs = plan.source.inputs or guess(model)
    inputs = make(specs) | plan.source.arguments
    return inputs if has_layout(specs) else _lengthened(inputs, plan.parallel_dims.cp_size) if specs else None


def _lengthened(inputs: Inputs, ranks: int) -> Inputs:
    """Repeats the tokens until cp shards them. On a shorter sequence, a check would prove nothing."""
    sequences = {name: it for name, it in inputs.items() if isinstance(it, Tensor) and it.dim() in (2, 3)}
    lengths = {it.shape[1] for name, it in sequences.items() if name.endswith("input_ids") or name == min(sequences)}
    short = {length for length in lengths if length and ranks > 1 and zigzag(length, ranks).has_copies}
    longer = torch.arange(2 * ranks + 3, device="cpu")
    return inputs | {name: it[:, longer % it.shape[1]] for name, it in sequences.items() if it.shape[1] in short}


def make(specs: Mapping[str, ExampleInput]) -> Inputs:
    generator = torch.Generator("cpu").manual_seed(0)
    inputs = {}
    for name, spec in sorted(specs.items()):
        dtype = getattr(torch, spec.dtype, None)
        if not isinstance(dtype, torch.dtype):
            raise PlanError(f"$.source.inputs.{name}.dtype: torch has no dtype {spec.dtype!r}")
        if dtype.is_floating_point:
            inputs[name] = torch.randn(spec.shape, generator=generator, device="cpu")
        else:
            low, high = spec.low or 0, spec.high or 0
            inputs[name] = torch.randint(low, high + 1, spec.shape, generator=generator, device="cpu").to(dtype)
        if spec.runs:
            inputs[name] = _spelled_out(spec, inputs[name])
    return inputs


def _spelled_out(spec: ExampleInput, drawn: Tensor) -> Tensor:
    """A drawn value must not pass for one that has a meaning."""
    given = [value for value, count in spec.runs for _ in range(count or 0)]
    taken = set(given)
    ordinary = next(value for value in itertools.count(max(spec.low or 0, 0)) if value not in taken)
    free = (ordinary if value in taken or value < 0 else value for value in drawn.flatten().tolist())
    values = [other if value is None else value for value, other in zip(given, free, strict=True)]
    return drawn.new_tensor(values).view(spec.shape)


def guess(model: nn.Module) -> dict[str, ExampleInput]:
    """Empty where the model does not show what it takes."""
    config: Any = getattr(model, "config", None)
    main = getattr(model, "main_input_name", None)
    parameters = inspect.signature(model.forward).parameters
    if main is None:
        first = next((module for module in model.modules() if isinstance(module, nn.Embedding | nn.Linear)), None)
        required = [p for p in parameters.values() if p.default is p.empty and p.kind != p.VAR_KEYWORD]
        if first is None or len(required) > 1:
            return {}
        if isinstance(first, nn.Embedding):
            return {"0": _tokens(first.num_embeddings)}
        return {"0": ExampleInput((_BATCH, _LENGTH, first.in_features), "float32")}

    specs = {}
    if main == "input_ids":
        # A head on a decoder finds each row's last token by the padding, and without that takes a single row.
        text, is_head = config.get_text_config(), "labels" in parameters and not hasattr(model, "generate")
        specs[main] = _tokens(text.vocab_size, 1 if is_head and getattr(text, "pad_token_id", 0) is None else _BATCH)
    elif main == "pixel_values" and hasattr(config, "image_size"):
        size = config.image_size if isinstance(config.image_size, tuple | list) else [config.image_size] * 2
        specs[main] = ExampleInput((_BATCH, getattr(config, "num_channels", 3), *size), "float32")
    elif main == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        specs[main] = ExampleInput((1, config.num_mel_bins, 2 * config.max_source_positions), "float32")
    if specs and "decoder_input_ids" in parameters:
        specs["decoder_input_ids"] = _tokens(config.vocab_size, specs[main].shape[0], _LENGTH - 2)
    return specs


def _tokens(vocabulary: int, batch: int = _BATCH, length: int = _LENGTH) -> ExampleInput:
    return ExampleInput((batch, length), "int64", 0, vocabulary - 1)


def differentiable(inputs: Inputs) -> tuple[Inputs, dict[str, Tensor]]:
    """Inputs whose floats need a gradient, and the leaves that get it. A forward may change the former in place."""
    leaves = {name: it.requires_grad_() for name, it in tensors_in(inputs, "input") if it.is_floating_point()}
    named = {name.replace(".", " ", 1): leaf for name, leaf in leaves.items()}
    with torch.enable_grad():
        return map_tensors(lambda it: it.clone() if it.requires_grad else it, inputs), named


def fitted(inputs: Inputs, model: nn.Module, real_integers: bool = False) -> Inputs:
    """On the model's device, and floats in its dtype. With `real_integers`, those stay where they are."""
    like = next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0))

    def fit(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():
            return tensor.to(like.device, like.dtype, copy=True)
        return tensor.to(tensor.device if real_integers else like.device, copy=True)

    return map_tensors(fit, inputs)
