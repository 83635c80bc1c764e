"""The kernels for the few rows of a draft give the bits of those for many."""

import numpy as np
import pytest

from tests.kernels.programs import chunk, load, random_program, step_logits


@pytest.mark.parametrize("seed", range(4))
def test_the_formats_of_int4_give_the_same_bits_for_any_few_rows(tmp_path, seed):
    runner = load(random_program(tmp_path, seed), quantization="int4", threads=1)
    tokens = list(range(17)) * 2
    expected = runner.logits(tokens)
    for count in range(1, 7):
        logits = step_logits(runner, chunk(tokens, 0, count, [0, 1, 2]))
        np.testing.assert_array_equal(logits, expected[:count])
