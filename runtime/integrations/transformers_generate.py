"""What `generate()` does outside the call that the ranks agree on."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from codegen.runtime.collectives.ports import by_key, call_with
from codegen.runtime.integrations import transformers
from codegen.runtime.serving.generation import GuardedStreamer
from codegen.runtime.sharding.installation import installed


def generate(original: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("cache_implementation") == "paged":  # it only calls `generate_batch`, whose thread makes the calls
        return original(model, *args, **kwargs)
    values, criteria_at = by_key(args, kwargs), 3 if len(args) > 3 else "stopping_criteria"
    streamer, record = values.get("streamer"), installed(model)
    if streamer is None or isinstance(streamer, GuardedStreamer) or not (record and record.installation.lockstep):
        return transformers.generate(original, model, *args, **kwargs)
    values["streamer"] = guarded = GuardedStreamer(streamer)
    values[criteria_at] = [*(values.get(criteria_at) or ()), guarded]
    result = call_with(functools.partial(transformers.generate, original, model), values)
    if guarded.error:
        raise guarded.error
    return result
