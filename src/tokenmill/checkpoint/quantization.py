"""Judges config.json's quantization_config, so that a refusal comes before any download."""

from typing import Any

import msgspec

from tokenmill.checkpoint.messages import quoted


class _WeightScheme(msgspec.Struct):
    type: str = "int"
    num_bits: int = 8
    symmetric: bool = True
    group_size: int | None = None
    block_structure: list[int] | None = None
    actorder: str | bool | None = None


class _Group(msgspec.Struct):
    weights: _WeightScheme | None = None


class _Sparsity(msgspec.Struct):
    format: str = "dense"


class _Quantization(msgspec.Struct):
    quant_method: str = "an unnamed method"
    weight_block_size: list[int] | None = None
    quant_algo: str | None = None  # For modelopt.
    # The rest is for compressed-tensors.
    format: str | None = None
    config_groups: dict[str, _Group | list[str]] | None = None
    sparsity_config: _Sparsity | None = None
    transform_config: dict[str, Any] | None = None


class _Config(msgspec.Struct):
    quantization_config: _Quantization | None = None
    quantization: _Quantization | None = None  # MLX uses this key.


def check_quantization(config: dict[str, Any]) -> None:
    """Raises ValueError unless the weights are plain, FP8 or MXFP4."""
    settings = msgspec.convert(config, _Config)
    quantization = settings.quantization_config or settings.quantization
    if quantization and (scheme := _unsupported_scheme(quantization)):
        raise ValueError(
            f"the weights are already quantised ({scheme}), and only FP8, MXFP4 and GGUF are "
            "supported; name a GGUF of the model, or name the original and pass "
            "--quantization int8 or int4"
        )


def _unsupported_scheme(quantization: _Quantization) -> str | None:
    method = quantization.quant_method
    detail: str | None
    match method:
        case "fp8" | "fbgemm_fp8" | "mxfp4":
            detail = _unsupported_blocks(quantization.weight_block_size)
        case "modelopt":
            algorithm = quantization.quant_algo
            is_fp8 = algorithm in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN")
            detail = None if is_fp8 else quoted(algorithm)
        case "compressed-tensors":
            detail = _unsupported_compression(quantization)
        case _:
            return quoted(method)
    return detail and f"{quoted(method)} with {detail}"


def _unsupported_compression(quantization: _Quantization) -> str | None:
    if quantization.format not in ("float-quantized", "naive-quantized"):
        return f"the format {quoted(quantization.format)}"
    if quantization.transform_config:
        return "a transform_config"
    if quantization.sparsity_config and quantization.sparsity_config.format != "dense":
        return f"the sparse format {quoted(quantization.sparsity_config.format)}"
    for group in (quantization.config_groups or {}).values():
        if not isinstance(group, _Group) or (weights := group.weights) is None:
            continue
        if (weights.type, weights.num_bits) != ("float", 8):
            return f"weights of type {quoted(weights.type)} in {quoted(weights.num_bits)} bits"
        if not weights.symmetric or weights.actorder in (True, "group", "dynamic"):
            return "zero points or reordered columns"
        sizes = [*(weights.block_structure or ()), max(weights.group_size or 1, 1)]
        if blocks := _unsupported_blocks(sizes):
            return blocks
    return None


def _unsupported_blocks(sizes: list[int] | None) -> str | None:
    """Only among powers of two does a table's shape tell how many weights share a scale."""
    for size in sizes or ():
        if size < 1 or size.bit_count() != 1:
            return f"a scale for every {quoted(size)} weights"
    return None
