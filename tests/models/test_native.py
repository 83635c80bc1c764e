"""Each family on the native kernels, in every weight format, against transformers."""

import contextlib
import dataclasses

import numpy as np
import pytest

from tests.models.cases import CASES, LENGTH
from tests.models.reference import run_program
from tokenmill import _native
from tokenmill.loading.fit import RunnerOptions
from tokenmill.loading.load import load_runner
from tokenmill.models import ops

# Attention rounds to int16, and on x86 so do the products of 16-bit checkpoints. One rounding errs
# by about 2**-13, and the dozens in a pass add up to about four times that. This is eight times.
EXACT_TOLERANCE = 2**-10

# Quantised, the error depends on the model. The yardstick is therefore the error of the simplest
# scheme of as many bits on the same model, with a margin because both errors are random draws.
QUANTISED_MARGIN = 1.25
LARGEST_LEVEL = {"int8": 127, "int4": 7}
GROUP = 32
NARROW_STEP = 1.35  # One product's error in INT8N, over that in INT8.


@pytest.fixture(autouse=True)
def the_same_int8_on_every_cpu(monkeypatch):
    monkeypatch.setattr(_native, "prefers_narrow", lambda _: False)


def native_logits(saved, program=None, quantization=None):
    program = program or saved.program()
    options = RunnerOptions(max_model_len=LENGTH, num_blocks=64, quantization=quantization)
    with contextlib.closing(load_runner(program, saved.logits.shape[1], options)) as runner:
        # A float32 checkpoint narrowed to 16 bits could hide within attention's error.
        stored = program.ops[0].table.dtype.lower()
        exact = stored == "f32" or runner.target == "neon"
        assert runner.weight_format == (quantization or (stored if exact else "int16"))
        return runner.logits(saved.tokens)


def error(logits, saved, average=np.mean):
    """The root mean square of the difference, over the logits' spread. Shifts of a row are free."""
    return np.sqrt(average((logits - saved.logits).var(axis=1)) / saved.logits.var(axis=1).mean())


def quantised_error(logits, saved):
    """Rounding sends a few rows to other experts, by chance, and those would decide a mean."""
    has_experts = any(isinstance(op, ops.Experts) for op in saved.program().ops)
    return error(logits, saved, np.median if has_experts else np.mean)


def rounded(values, largest_level):
    """Each group of a row, to the nearest of the levels that span its largest value."""
    groups = np.array_split(values, range(GROUP, values.shape[1], GROUP), axis=1)
    steps = [np.abs(group).max(axis=1, keepdims=True) / largest_level for group in groups]
    return np.hstack(
        [np.round(group / step) * step for group, step in zip(groups, steps, strict=True)]
    )


def tolerance(saved, quantization):
    if quantization is None:
        return EXACT_TOLERANCE
    plainly_quantised = run_program(
        saved.program(),
        saved.tokens,
        round_weights=lambda weights: rounded(weights, LARGEST_LEVEL[quantization]),
        round_inputs=lambda rows: rounded(rows, LARGEST_LEVEL["int8"]),
    )
    return QUANTISED_MARGIN * quantised_error(plainly_quantised, saved)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("case", CASES)
def test_logits_match_in_every_stored_type(saved, case, dtype):
    model = saved(case, dtype)
    logits = native_logits(model)
    assert error(logits, model) < EXACT_TOLERANCE
    np.testing.assert_allclose(logits, model.logits, rtol=0, atol=0.02)  # No single one strays.


@pytest.mark.parametrize("quantization", ["int8", "int4"])
@pytest.mark.parametrize("case", CASES)
def test_quantised_logits_are_as_close_as_plain_rounding_gives(saved, case, quantization):
    model = saved(case)
    logits = native_logits(model, quantization=quantization)
    assert EXACT_TOLERANCE < quantised_error(logits, model) < tolerance(model, quantization)


@pytest.mark.parametrize("case", ["llama2", "gemma3", "phi3", "gpt2", "qwen3.5", "mixtral"])
def test_the_narrow_int8_errs_by_its_coarser_steps_alone(saved, case, monkeypatch):
    model = saved(case)
    monkeypatch.setattr(_native, "prefers_narrow", lambda _: True)
    logits = native_logits(model, quantization="int8")
    assert quantised_error(logits, model) < NARROW_STEP * tolerance(model, "int8")


@pytest.mark.parametrize("quantization", ["int8", "int4"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("case", ["phi3", "gpt2"])  # Sliced and transposed matrices.
def test_every_stored_type_can_be_quantised(saved, case, dtype, quantization):
    model = saved(case, dtype)
    assert error(native_logits(model, quantization=quantization), model) < tolerance(
        model, quantization
    )


def test_logits_match_on_real_weights(real):
    assert error(native_logits(real), real) < EXACT_TOLERANCE


@pytest.mark.parametrize(
    ("case", "kind", "mistake", "quantization"),
    [
        ("gemma2", ops.Attention, {"soft_cap": 3.1}, None),
        ("gpt2", ops.Linear, {"bias": None}, None),
        ("mistral", ops.Attention, {"window": 18}, "int8"),
        ("llama2", ops.Attention, {"scale": 0.14}, "int8"),
        ("mistral", ops.Attention, {"window": None}, "int4"),
        ("llama2", ops.Rotate, {"rope": ops.Rope(np.zeros(1, np.float32))}, "int4"),
    ],
)
def test_the_tolerances_catch_a_mistake_in_one_op(saved, case, kind, mistake, quantization):
    model = saved(case)
    program = model.program()
    first = next(op for op in program.ops if isinstance(op, kind))
    wrong = tuple(dataclasses.replace(op, **mistake) if op is first else op for op in program.ops)
    logits = native_logits(model, dataclasses.replace(program, ops=wrong), quantization)
    assert error(logits, model) > tolerance(model, quantization)
