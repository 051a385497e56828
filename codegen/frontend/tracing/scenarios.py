"""The runs that freeze watches: each path through the model that a user is likely to take."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from codegen.frontend.tracing.gradient_mode import as_with_gradients
from codegen.harness.examples import Inputs, call
from codegen.harness.weights import noise

Give = Callable[[Inputs], Inputs]


@attrs.frozen
class Scenario:
    """`run` passes the inputs that it makes through `give`, which marks them as the model's own."""

    name: str
    run: Callable[[Any, Give], object]
    training: bool = False
    attention: str | None = None
    required: bool = False  # the model may well not support the others

    def enter(self, model: Any, part: nn.Module) -> AbstractContextManager[None]:
        """Set up the model, or just that part of it. Run it inside the result."""
        part.train(self.training)
        configs = {id(config): config for module in part.modules() if (config := vars(module).get("config"))}
        for config in configs.values() if self.attention else ():
            config._attn_implementation = self.attention if model._supports_sdpa else "eager"
        return as_with_gradients() if self.training else nullcontext()


def scenarios(model: Any, examples: Sequence[Inputs]) -> list[Scenario]:
    return [scenario for inputs in examples for scenario in _scenarios_of(model, inputs)]


def _scenarios_of(model: Any, inputs: Inputs) -> list[Scenario]:
    def forward(given: Inputs = inputs, /, **options: Any) -> Callable[[Any, Give], object]:
        return lambda model, give: call(model, give(given) | options)

    if not hasattr(model, "_supports_sdpa"):
        return [Scenario("forward", forward(), required=True), Scenario("training", forward(), training=True)]
    no_cache = {"use_cache": False} if hasattr(model.config, "use_cache") else {}
    recordable = {name for module in model.modules() for name in getattr(module, "_can_record_outputs", None) or ()}
    routers = ["router_logits"] * hasattr(model.config, "output_router_logits")
    everything = {
        f"output_{name}": True
        for name in sorted({"attentions", "hidden_states", *routers} | recordable - {"cross_attentions"})
    }
    found = [
        Scenario("forward", forward(**no_cache), attention="sdpa", required=True),
        Scenario("training", forward(**no_cache, **everything), training=True, attention="eager"),
    ]
    takes = inspect.signature(model.forward).parameters.keys() & {"encoder_hidden_states", "encoder_outputs"}
    if takes and inputs.keys() == {"input_ids"}:
        states = noise((len(inputs["input_ids"]), 5, model.config.get_text_config().hidden_size), 0)
        memory: Inputs = (
            {"encoder_hidden_states": states} if "encoder_hidden_states" in takes else {"encoder_outputs": [states]}
        )
        attend = forward(inputs | memory, **no_cache, **everything)
        found.append(Scenario("cross-attention", attend, training=True, attention="eager"))
    if model.can_generate():
        found.append(Scenario("generate", lambda model, give: _generate(model, give, inputs), attention="sdpa"))
    return found


def _generate(model: Any, give: Give, inputs: Inputs) -> None:
    """A prompt and one more token, at another batch size, through the model's own cache."""
    main = model.main_input_name
    prompt: Tensor = inputs.get(main, inputs.get("0"))  # type: ignore[assignment]
    options = {"min_new_tokens": 2, "max_new_tokens": 2, "do_sample": False, "num_beams": 1, "disable_compile": True}
    if prompt.is_floating_point():
        arguments = {main: prompt[:1]}
    else:
        prompt = prompt[:1, :3].repeat(3, 1)
        mask = torch.ones_like(prompt)
        mask[0, : prompt.shape[1] // 2] = 0
        arguments = {main: prompt, "attention_mask": mask}
    model.generate(**give(arguments), **options)
