"""llama.cpp's server on all cores, behind as much of a model's interface as the decode workloads use."""

import json
import socket
import subprocess
import time
from pathlib import Path
from typing import Any
from urllib.error import URLError
from urllib.request import ProxyHandler, build_opener

import torch
from torch import Tensor, nn

SERVER = "llama-server"
_HOST = "127.0.0.1"
_ENDS_WITH_THIS_RANK = ("setpriv", "--pdeathsig", "KILL")


class LlamaCpp(nn.Module):
    def __init__(self, model: Any, file: Path, threads: int, storage: str = "F32") -> None:
        super().__init__()
        self.config = model.config
        write_gguf(model, file, storage)
        with socket.create_server((_HOST, 0)) as free:
            port = free.getsockname()[1]
        self._address, self._opener = f"http://{_HOST}:{port}", build_opener(ProxyHandler({}))
        options = {"--model": file, "--host": _HOST, "--port": port, "--threads": threads, "--ctx-size": 256}
        options |= {"--parallel": 1, "--cache-ram": 0}
        # Its own default keeps the keys in fp16, which is its quickest, and gives the same tokens here.
        command = [*_ENDS_WITH_THIS_RANK, SERVER, *(str(word) for pair in options.items() for word in pair)]
        server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while server.poll() is None:
            try:
                self._opener.open(f"{self._address}/health").close()
                return
            except URLError:
                time.sleep(0.1)
        raise RuntimeError(f"{SERVER} ended with status {server.returncode}")

    def generate(self, input_ids: Tensor, max_new_tokens: int, **_: Any) -> Tensor:
        (prompt,) = input_ids.tolist()
        request = {"prompt": prompt, "n_predict": max_new_tokens, "samplers": ["top_k"], "top_k": 1}
        request |= {"ignore_eos": True, "cache_prompt": False, "return_tokens": True}
        with self._opener.open(f"{self._address}/completion", json.dumps(request).encode()) as reply:
            return torch.tensor([prompt + json.load(reply)["tokens"]])


def write_gguf(model: Any, file: Path, storage: str = "F32") -> None:
    """A Llama with a made-up vocabulary, since only token ids travel. `storage` is the type of its matrices."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(file, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"<0x{at:02X}>" if at < 256 else f"t{at}" for at in range(config.vocab_size)])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.state_dict().items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # it rotates neighbours, and transformers halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        kind = gguf.GGMLQuantizationType[storage if weight.dim() == 2 else "F32"]
        values = gguf.quantize(weight.float().numpy(), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
