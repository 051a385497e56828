"""Small plans to check, explain and edit."""

import copy
import json

from folders import DATA

HYPERPARALLEL = DATA / "hyperparallel_qwen3_tp2.json"

ATTN, MLP = "model.layers.*.self_attn", "model.layers.*.mlp"

P = "P(sum)"

FUNCTION = {"_target_": "nowhere.function"}


def entry(inputs="R>R", outputs="R>R", params=None, axis="tp", argument="x", **extra):
    """`inputs` and `outputs` are transitions, written `src>dst`."""
    (in_src, in_dst), (out_src, out_dst) = inputs.split(">"), outputs.split(">")
    return {
        "params": {name: {axis: placement} for name, placement in (params or {}).items()},
        "in_src": {argument: {axis: in_src}},
        "in_dst": {argument: {axis: in_dst}},
        "out_src": {"output": {axis: out_src}},
        "out_dst": {"output": {axis: out_dst}},
        **extra,
    }


def toy(entries, classes=None, axis="tp", **extra):
    return {
        "mesh_dim_names": [axis],
        "parallel_dims": {f"{axis}_size": 2},
        "param_plan": entries,
        "boundary_classes": dict.fromkeys(entries, "Block") | (classes or {}),
        **extra,
    }


def frozen(layers=4):
    """A Llama with attention biases and tied embeddings, as freeze records it."""
    every = f"model.layers.{{0-{layers - 1}}}"
    attn, mlp = f"{every}.self_attn", f"{every}.mlp"
    linears = {f"{attn}.{name}_proj": [rows, 64] for name, rows in {"q": 64, "k": 32, "v": 32, "o": 64}.items()}
    linears |= {f"{mlp}.gate_proj": [96, 64], f"{mlp}.up_proj": [96, 64], f"{mlp}.down_proj": [64, 96]}
    modules = {"": "LM", "model": "Body", "model.layers": "ModuleList", every: "Layer", attn: "Attention", mlp: "MLP"}
    modules |= {
        "model.embed_tokens": "Embedding",
        "lm_head": "Linear",
        f"{every}.norm": "Norm",
        f"{attn}.q_norm": "Norm",
    }
    shapes = {f"{path}.weight": shape for path, shape in linears.items()}
    shapes |= {f"{path}.bias": shape[:1] for path, shape in linears.items() if attn in path}
    shapes |= {f"{every}.norm.weight": [64], f"{attn}.q_norm.weight": [16]}
    shapes |= {"model.embed_tokens.weight": [255, 64], "lm_head.weight": [255, 64]}
    heads = {f"{name}_proj.{kind}": "S(0)" for name in "qkv" for kind in ("weight", "bias")} | {"o_proj.weight": "S(1)"}
    wide = {"gate_proj.weight": "S(0)", "up_proj.weight": "S(0)", "down_proj.weight": "S(1)"}
    edges = [
        ("model.embed_tokens", "model.layers.0.self_attn"),
        (attn, mlp),
        (f"model.layers.{{0-{layers - 2}}}.mlp", f"model.layers.{{1-{layers - 1}}}.self_attn"),
        (f"model.layers.{layers - 1}.mlp", "lm_head"),
    ]
    return {
        "mesh_dim_names": ["tp"],
        "parallel_dims": {"tp_size": 2},
        "param_plan": {
            "model.embed_tokens": entry("R>R", f"{P}>R", {"weight": "S(0)"}),
            ATTN: entry("R>R", f"{P}>R", heads, deferred_bias_params=["o_proj.bias"], tp_divide_attrs=["heads"]),
            MLP: entry("R>R", f"{P}>R", wide),
            "lm_head": entry("R>R", "S(-1)>R", {"weight": "S(0)"}),
        },
        "tied_pairs": [["model.embed_tokens.weight", "lm_head.weight"]],
        "source": {
            "model_type": "llama",
            "modules": modules | dict.fromkeys(linears, "Linear"),
            "shapes": shapes,
            "units": {f"{attn}.{name}_proj.weight": [16, 1] for name in "qkv"} | {f"{attn}.o_proj.weight": [1, 16]},
            "attributes": {f"{attn}.heads": 4, f"{attn}.odd": 3},
            "classes": {
                name: {"module": "absent_package", "qualname": name, "signature": "x, mask=None"}
                for name in ("Attention", "MLP", "Linear", "Embedding")
            },
        },
        "dataflow": [
            {"producer": "", "consumer": "model.embed_tokens", "input": "x", "sent": {}, "received": {}},
            *(
                {"producer": a, "consumer": b, "output": "output", "input": "x", "sent": {}, "received": {}}
                for a, b in edges
            ),
            {"producer": "lm_head", "consumer": "", "output": "output", "sent": {}, "received": {}},
        ],
    }


def hyperparallel():
    return json.loads(HYPERPARALLEL.read_text())


def edited(data, changes):
    """A copy with each `a/b/c` set to its value, or removed for None. A module's path stands for its entry."""
    data = copy.deepcopy(data)
    for place, value in changes.items():
        *parents, last = place.split("/")
        node = data["param_plan"] if place.split("/")[0] in data["param_plan"] else data
        for key in parents:
            node = node.setdefault(key, {})
        if value is None:
            del node[last]
        else:
            node[last] = value
    return data


COLUMN, ROW = entry("R>R", "S(-1)>S(-1)", {"weight": "S(0)"}), entry("S(-1)>S(-1)", f"{P}>R", {"weight": "S(1)"})
