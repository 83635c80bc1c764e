"""FP8 and MXFP4 safetensors give the logits of their weights as PyTorch decodes them."""

import contextlib
import copy
import json
import random

import numpy as np
import pytest

from tests.support.fuzz import examples
from tests.support.refusal import refused
from tests.support.safetensors_file import safetensors_bytes
from tests.support.tiny_model import SMALLEST_CONFIG, llama_tensors, write_llama
from tokenmill.checkpoint.quantization import check_quantization
from tokenmill.checkpoint.source import ModelSource
from tokenmill.loading.fit import RunnerOptions
from tokenmill.loading.load import load_runner
from tokenmill.models import open_model

TOKENS = list(range(32))
UP = "model.layers.0.mlp.up_proj.weight"
FP8_WEIGHTS = {"type": "float", "num_bits": 8, "strategy": "channel", "group_size": None}


def compressed(weights=FP8_WEIGHTS, **changes):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    settings = {"format": "float-quantized", "config_groups": groups, "sparsity_config": {}}
    return {"quant_method": "compressed-tensors"} | settings | changes


def fp8(suffix, block, scale_shape=None, scale_type="F32"):
    """An encoder, which returns a matrix's tensors by suffix and the values that they mean."""

    def encode(values, random):
        import torch

        rows, columns = (size or whole for size, whole in zip(block, values.shape, strict=True))
        down, across = np.arange(len(values)) // rows, np.arange(values.shape[1]) // columns
        exponents = random.integers(-10, -6, (down[-1] + 1, across[-1] + 1))
        scales = 2.0**exponents * (1 if scale_type == "F8_E8M0" else 1.25)
        spread = scales[np.ix_(down, across)]
        codes = torch.tensor(np.clip(values / spread, -448, 448)).to(torch.float8_e4m3fn)
        table = (exponents + 127).astype(np.uint8) if scale_type == "F8_E8M0" else scales
        table = table if scale_shape is None else table.reshape(scale_shape)
        stored = {"": ("F8_E4M3", codes.view(torch.uint8).numpy()), suffix: (scale_type, table)}
        return stored, codes.float().numpy() * spread

    return encode


def mxfp4(values, random):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = random.integers(0, 256, (len(values), values.shape[1] // 32, 16), np.uint8)
    scales = random.integers(120, 123, blocks.shape[:2], np.uint8)
    [decoded] = convert_moe_packed_tensors(torch.tensor(blocks[None]), torch.tensor(scales[None]))
    return {"_blocks": ("U8", blocks), "_scales": ("U8", scales)}, decoded.T.float().numpy()


SCHEMES = {
    "per tensor": ({"quant_method": "fp8"}, fp8("_scale", (0, 0), scale_shape=())),
    "per row": ({"quant_method": "fbgemm_fp8"}, fp8("_scale", (1, 0))),
    "per row, flat": (compressed(), fp8("_scale", (1, 0), scale_shape=-1, scale_type="BF16")),
    "per block": (
        {"quant_method": "fp8", "weight_block_size": [32, 128]},
        fp8("_scale_inv", (32, 128)),
    ),
    "per block, E8M0": (
        {"quant_method": "fp8", "weight_block_size": [32, 32], "scale_fmt": "ue8m0"},
        fp8("_scale_inv", (32, 32), scale_type="F8_E8M0"),
    ),
    "mxfp4": ({"quant_method": "mxfp4"}, mxfp4),
}


def as_phi3(tensors):
    """With fused matrices, whose scales must be split too."""
    tensors = dict(tensors)
    fusions = {"self_attn.qkv": ["q", "k", "v"], "mlp.gate_up": ["gate", "up"]}
    for layer in range(SMALLEST_CONFIG["num_hidden_layers"]):
        for fused, parts in fusions.items():
            block = f"model.layers.{layer}.{fused.partition('.')[0]}"
            matrices = [tensors.pop(f"{block}.{part}_proj.weight") for part in parts]
            tensors[f"model.layers.{layer}.{fused}_proj.weight"] = np.vstack(matrices)
    return tensors


def write(folder, config, tensors):
    write_llama(folder, config, {})
    (folder / "model.safetensors").write_bytes(safetensors_bytes(tensors, "F32"))
    return folder


def record(folder):
    return open_model(ModelSource(folder)).record(len(TOKENS))


def logits(folder):
    options = RunnerOptions(max_model_len=len(TOKENS), num_blocks=4)
    with contextlib.closing(load_runner(record(folder), len(TOKENS), options)) as runner:
        return runner.logits(TOKENS)


@pytest.mark.parametrize("family", ["Llama", "Phi3"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_logits_are_those_of_the_decoded_weights(tmp_path, scheme, family):
    (quantization, encode), random = SCHEMES[scheme], np.random.default_rng(0)
    config = SMALLEST_CONFIG | {"architectures": [f"{family}ForCausalLM"]}
    plain = as_phi3(llama_tensors(config)) if family == "Phi3" else llama_tensors(config)
    quantised = dict(plain)
    for name in [name for name in plain if "_proj" in name]:
        stored, plain[name] = encode(quantised.pop(name), random)
        quantised |= {name + suffix: tensor for suffix, tensor in stored.items()}
    expected = logits(write(tmp_path / "plain", config, plain))
    config |= {"quantization_config": quantization}
    actual = logits(write(tmp_path / "quantised", config, quantised))
    # The weights are exact, and the error comes from rounding activations to integers.
    assert (actual - expected).std() < 0.03 * expected.std()


CODES = ("F8_E4M3", np.zeros((160, 64), np.uint8))
NIBBLES = ("U8", np.zeros((160, 2, 16), np.uint8))


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ({"": CODES}, f"no tensor {UP}_scale"),
        ({"": CODES, "_scale": np.ones((7, 1))}, "does not divide [160, 64]"),
        ({"": CODES, "_scale": np.ones((160, 1, 2))}, "does not divide"),
        ({"": CODES, "_scale": ("F8_E4M3", np.ones(1, np.uint8))}, "not a type for scales"),
        ({"": ("F8_E5M2", CODES[1])}, "has type F8_E5M2"),
        ({"_blocks": NIBBLES}, f"no tensor {UP}_scales"),
        ({"_blocks": NIBBLES, "_scales": np.ones((160, 2))}, "must be U8"),
    ],
)
def test_bad_codes_or_scales_are_refused(tmp_path, stored, cause):
    tensors = llama_tensors(SMALLEST_CONFIG)
    del tensors[UP]
    tensors |= {UP + suffix: tensor for suffix, tensor in stored.items()}
    with refused(cause):
        record(write(tmp_path, SMALLEST_CONFIG, tensors))


def test_a_fused_matrix_is_not_split_inside_a_block_of_scales(tmp_path):
    name = "model.layers.0.mlp.gate_up_proj.weight"
    tensors = as_phi3(llama_tensors(SMALLEST_CONFIG))
    tensors |= {name: ("F8_E4M3", np.zeros((320, 64), np.uint8)), f"{name}_scale": np.ones((3, 1))}
    with refused("one scale for 128 rows", "row 160"):
        record(write(tmp_path, SMALLEST_CONFIG | {"architectures": ["Phi3ForCausalLM"]}, tensors))


@pytest.mark.parametrize(
    ("quantization", "cause"),
    [
        ({"quant_method": "awq", "bits": 4}, "'awq'"),
        ({"quant_method": "gptq", "format": "gptq"}, "'gptq'"),
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "'modelopt' with 'NVFP4'"),
        ({"quant_method": "fp8", "weight_block_size": [96, 128]}, "every 96 weights"),
        (compressed(format="pack-quantized"), "'compressed-tensors' with the format 'pack-quan"),
        (compressed({"type": "int"}, format="naive-quantized"), "type 'int' in 8 bits"),
        (compressed(FP8_WEIGHTS | {"actorder": "group"}), "reordered columns"),
        (compressed(transform_config={"config_groups": {}}), "transform_config"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "'sparse-24-bitmask'"),
    ],
)
def test_another_scheme_is_refused_before_any_weights_are_read(tmp_path, quantization, cause):
    config = SMALLEST_CONFIG | {"quantization_config": quantization}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with refused("already quantised", cause):
        open_model(ModelSource(tmp_path))


@pytest.mark.fuzz
def test_any_quantization_config_is_accepted_or_clearly_refused():
    values = [None, True, 0, -1, 3, 10**400, 0.5, "", "\ud800\n", [], [0], [None], {}, {"a": 1}]
    outcomes = set()
    for seed in range(examples(500)):
        randomness = random.Random(seed)
        quantization = copy.deepcopy(randomness.choice(list(SCHEMES.values()))[0])
        place = quantization
        while isinstance(place[key := randomness.choice(list(place))], dict) and place[key]:
            place = place[key]
        place[key] = randomness.choice(values)
        try:
            outcomes.add(check_quantization({"quantization_config": quantization}))
        except ValueError as error:
            assert str(error).isprintable(), seed
            outcomes.add("refused")
    assert outcomes == {None, "refused"}
