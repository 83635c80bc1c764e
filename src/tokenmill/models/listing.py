"""A program as text, one op a line, for people who write or debug a model definition."""

import dataclasses

import numpy as np

from tokenmill.checkpoint.tensors import Matrix
from tokenmill.models.ops import Activation, Columns, Op, Program, Rope, Routing


def format_program(program: Program) -> str:
    """Buffers are b0, b1 and so on. Fields that have their default are left out."""
    widths = program.buffer_widths
    header = "buffers " + " ".join(f"b{index}[{width}]" for index, width in enumerate(widths))
    return "\n".join([header, *(_format_op(op, widths) for op in program.ops)])


def _format_op(op: Op | Routing, widths: tuple[int, ...]) -> str:
    values = ((field, getattr(op, field.name)) for field in dataclasses.fields(op))
    shown = [
        f"{field.name}={_format_value(value, widths)}"
        for field, value in values
        if isinstance(value, np.ndarray) or value != field.default
    ]
    return " ".join([type(op).__name__.lower(), *shown])


def _format_value(value: object, widths: tuple[int, ...]) -> str:
    match value:
        case Columns(buffer, width, offset):
            whole = width == widths[buffer]
            return f"b{buffer}" if whole else f"b{buffer}[{offset}:{offset + width}]"
        case Matrix():
            stacked = f"{value.count}x" if value.count > 1 else ""
            return f"{value.name}({stacked}{value.outputs}x{value.inputs},{value.dtype})"
        case (first, _, _, _, _, *_, last):  # The matrices of many experts.
            return f"{_format_value(first, widths)}+...+{_format_value(last, widths)}"
        case tuple():
            return "+".join(_format_value(part, widths) for part in value)
        case np.ndarray():
            return f"[{len(value)}]"
        case Rope(frequencies, magnitude, query_scale):
            return f"[{len(frequencies)}]*{magnitude:g}" + (
                f",{query_scale}" if query_scale else ""
            )
        case Routing():
            return f"({_format_op(value, widths).removeprefix('routing ')})"
        case Activation():
            return value.name.lower()
        case float():
            return f"{value:g}"
    return str(value)
