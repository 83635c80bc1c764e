import pytest

from tests.models.cases import CASES
from tests.support.tiny_model import SMALLEST_CONFIG, write_llama
from tokenmill.checkpoint.source import ModelSource
from tokenmill.models import open_model, ops
from tokenmill.models.listing import format_program


def record_llama(folder, layers):
    write_llama(folder, SMALLEST_CONFIG | {"num_hidden_layers": layers})
    return open_model(ModelSource(folder)).record(16)


def test_more_layers_need_no_more_buffers_or_rope_tables(tmp_path):
    shallow, deep = record_llama(tmp_path / "shallow", 1), record_llama(tmp_path / "deep", 9)
    assert deep.buffer_widths == shallow.buffer_widths
    assert len({op.rope for op in deep.ops if isinstance(op, ops.Rotate)}) == 1


@pytest.mark.parametrize("case", CASES)
def test_no_product_or_attention_writes_over_its_input(saved, case):
    """The reference interpreter would not notice: it reads all inputs before it writes."""
    program = saved(case).program()
    for op in program.ops:
        if isinstance(op, ops.Linear):
            assert op.x.buffer != op.out.buffer
            assert all(x.width == program.buffer_widths[x.buffer] for x in (op.x, op.out))
        elif isinstance(op, ops.Attention):
            assert op.out.buffer != op.q.buffer


def test_a_program_prints_one_op_a_line(tmp_path):
    listing = format_program(record_llama(tmp_path, 1)).replace("model.layers.0.", "")
    assert listing.splitlines() == [
        "buffers b0[64] b1[64] b2[512] b3[256] b4[160]",
        "embed out=b0 table=model.embed_tokens.weight(32x64,BF16)",
        "norm x=b0 out=b1 weight=[64] eps=1e-05",
        "linear x=b1 out=b2 parts=self_attn.q_proj.weight(256x64,BF16)"
        "+self_attn.k_proj.weight(128x64,BF16)+self_attn.v_proj.weight(128x64,BF16)",
        "rotate q=b2[0:256] k=b2[256:384] head_size=64 rope=[32]*1",
        "cachekv k=b2[256:384] v=b2[384:512] head_size=64",
        "selectrows",
        "attention q=b2[0:256] out=b3 layer=0 scale=0.125",
        "linear x=b3 out=b0 parts=self_attn.o_proj.weight(64x256,BF16) accumulate=True",
        "norm x=b0 out=b1 weight=[64] eps=1e-05",
        "linear x=b1 out=b4 parts=mlp.gate_proj.weight(160x64,BF16)"
        "+mlp.up_proj.weight(160x64,BF16) activation=silu gated=True",
        "linear x=b4 out=b0 parts=mlp.down_proj.weight(64x160,BF16) accumulate=True",
        "norm x=b0 out=b1 weight=[64] eps=1e-05",
        "logits x=b1 head=lm_head.weight(32x64,BF16)",
    ]
