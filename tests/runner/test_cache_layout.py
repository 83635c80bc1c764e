"""Layers are dealt into groups whose blocks have one size, and little of a block goes unused."""

import pytest

from tokenmill import _native


def layer_bytes(num_heads, head_size):
    return num_heads * 2 * 16 * (2 * head_size + 4)


@pytest.mark.parametrize(
    ("full", "sliding", "num_tables"),
    [
        pytest.param((32, 5, 64), (0, 1, 64), 1, id="dense"),
        pytest.param((0, 1, 64), (32, 8, 128), 1, id="Mistral 7B"),
        pytest.param((13, 4, 256), (13, 4, 256), 2, id="Gemma 2 2B"),
        pytest.param((5, 4, 256), (29, 4, 256), 7, id="Gemma 3 4B"),
        pytest.param((10, 16, 128), (52, 16, 128), 13, id="Gemma 3 27B"),
        pytest.param((3, 1, 512), (12, 1, 256), 3, id="unequal heads"),
        pytest.param((10, 4, 512), (50, 16, 256), 11, id="unequal heads and counts"),
    ],
)
def test_groups_waste_little(full, sliding, num_tables):
    layers = [(*full[1:], None)] * full[0] + [(*sliding[1:], 1024)] * sliding[0]
    block_bytes, groups = _native.cache_layout(layers, [])
    assert len(groups) == num_tables
    assert 1 <= num_tables * block_bytes / sum(layer_bytes(*each[:2]) for each in layers) < 1.09


def test_a_state_fills_blocks_of_the_size_that_the_kv_layers_have():
    block_bytes, groups = _native.cache_layout([(2, 256, None)] * 10, [(32, 128 * 128)] * 30)
    assert block_bytes // layer_bytes(2, 256) == 10
    assert groups == [(None, 0), (None, 32 * 30 // 5)]


def test_a_block_holds_the_largest_piece_of_a_state():
    block_bytes, groups = _native.cache_layout([(1, 16, None)], [(3, 5000)])
    assert block_bytes >= 4 * 5000 and groups[-1] == (None, 3)


def test_a_program_may_have_no_cache():
    assert _native.cache_layout([], []) == (0, [])
