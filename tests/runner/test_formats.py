import pytest

from tests.kernels.programs import random_program
from tokenmill.runner.formats import WeightPlan


@pytest.mark.parametrize(
    ("stored", "dtype", "prefers_int16", "expected"),
    [
        ("BF16", "auto", True, "int16"),
        ("F16", "bfloat16", True, "int16"),
        ("BF16", "float32", True, "bf16"),
        ("F32", "auto", True, "f32"),
        ("F32", "half", True, "int16"),
        ("BF16", "half", False, "bf16"),
        ("F32", "half", False, "f16"),
    ],
)
def test_the_format_follows_the_checkpoint_and_dtype(
    tmp_path, stored, dtype, prefers_int16, expected
):
    plan = WeightPlan(random_program(tmp_path, 0, [stored]), dtype, None, prefers_int16)
    assert plan.format_name == expected
