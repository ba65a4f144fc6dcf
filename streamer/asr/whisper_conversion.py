"""Converts a Whisper checkpoint from safetensors to CTranslate2's int8 format.

CTranslate2's own converter needs torch and transformers. This one runs as a script.
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import Tokenizer

type _Weights = dict[str, NDArray[np.floating]]


def convert_model(source: Path, target: Path) -> None:
    from ctranslate2.specs import WhisperSpec

    config = json.loads((source / "config.json").read_bytes())
    layer_count, head_count = config["decoder_layers"], config["decoder_attention_heads"]
    spec = WhisperSpec(
        config["encoder_layers"], config["encoder_attention_heads"], layer_count, head_count
    )
    weights = load_file(source / "model.safetensors")
    _set_weights(spec, {name.removeprefix("model."): weights.pop(name) for name in list(weights)})

    generation_path = source / "generation_config.json"
    settings = config | (
        json.loads(generation_path.read_bytes()) if generation_path.exists() else {}
    )
    spec.config.suppress_ids = settings.get("suppress_tokens") or []
    spec.config.suppress_ids_begin = settings.get("begin_suppress_tokens") or []
    spec.config.lang_ids = sorted(settings.get("lang_to_id", {}).values())
    default_heads = [
        (layer, head)
        for layer in range(layer_count // 2, layer_count)
        for head in range(head_count)
    ]
    spec.config.alignment_heads = settings.get("alignment_heads", default_heads)

    ids = Tokenizer.from_file(str(source / "tokenizer.json")).compile().get_vocab()
    tokens = sorted(ids, key=ids.__getitem__)[: config["vocab_size"]]
    timestamp_tokens = (
        f"<|{step * 0.02:.2f}|>" for step in range(config["vocab_size"] - len(tokens))
    )
    spec.register_vocabulary([*tokens, *timestamp_tokens])
    spec.validate()
    spec.optimize("int8")
    spec.save(str(target))
    shutil.copyfile(source / "tokenizer.json", target / "tokenizer.json")


def _set_weights(spec: Any, weights: _Weights) -> None:
    def set_linear(module: Any, *names: str) -> None:
        """Stack the projections `names`, which share an input. Key projections have no bias."""
        matrices = [weights[f"{name}.weight"] for name in names]
        module.weight = np.concatenate(matrices)
        module.bias = np.concatenate(
            [
                weights.get(f"{name}.bias", np.zeros(len(matrix), matrix.dtype))
                for name, matrix in zip(names, matrices, strict=True)
            ]
        )

    def set_norm(module: Any, name: str) -> None:
        module.gamma, module.beta = weights[f"{name}.weight"], weights[f"{name}.bias"]

    def set_attention(module: Any, name: str, *stacks: str) -> None:
        for projection, stack in zip(module.linear, [*stacks, "out"], strict=True):
            set_linear(projection, *(f"{name}.{role}_proj" for role in stack.split()))
        set_norm(module.layer_norm, f"{name}_layer_norm")

    set_linear(spec.encoder.conv1, "encoder.conv1")
    set_linear(spec.encoder.conv2, "encoder.conv2")
    spec.decoder.embeddings.weight = weights["decoder.embed_tokens.weight"]
    spec.decoder.projection.weight = weights.get("proj_out.weight", spec.decoder.embeddings.weight)
    for side, stack in (("encoder", spec.encoder), ("decoder", spec.decoder)):
        stack.position_encodings.encodings = weights[f"{side}.embed_positions.weight"]
        set_norm(stack.layer_norm, f"{side}.layer_norm")
        for index, layer in enumerate(stack.layer):
            name = f"{side}.layers.{index}"
            set_attention(layer.self_attention, f"{name}.self_attn", "q k v")
            if side == "decoder":
                set_attention(layer.attention, f"{name}.encoder_attn", "q", "k v")
            set_linear(layer.ffn.linear_0, f"{name}.fc1")
            set_linear(layer.ffn.linear_1, f"{name}.fc2")
            set_norm(layer.ffn.layer_norm, f"{name}.final_layer_norm")


if __name__ == "__main__":
    # CTranslate2 would spend seconds importing torch, if it is installed.
    sys.modules["torch"] = None  # type: ignore[assignment]
    convert_model(*map(Path, sys.argv[1:]))
