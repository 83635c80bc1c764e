"""Families that users define themselves, as docs/adding-a-model.md shows."""

import math
from pathlib import Path

import numpy as np
import pytest

from tests.support.manual import Page
from tests.support.tiny_model import SMALLEST_CONFIG, llama_tensors, write_llama
from tokenmill.checkpoint.source import ModelSource
from tokenmill.models import families, open_model
from tokenmill.models.definition import Positive
from tokenmill.models.listing import format_program
from tokenmill.models.llama import Llama
from tokenmill.models.plan import Plan
from tokenmill.models.qwen import Qwen3
from tokenmill.models.windowed import Windowed
from tokenmill.ops import Rows
from tokenmill.runner.build import op_records
from tokenmill.runner.formats import WeightPlan


@pytest.mark.parametrize("base", [Llama, Windowed])
def test_a_subclass_scales_embeddings_and_renames_keys(base, tmp_path, monkeypatch):
    class Scaled(base, frozen=True, kw_only=True):
        architecture = "ScaledForCausalLM"
        model_type = "scaled"

        embedding_multiplier: Positive = 1.0

        @property
        def embedding_scale(self):
            return self.embedding_multiplier

        @classmethod
        def respell(cls, config):
            renamed = {"embedding_multiplier": config["gain"]} if "gain" in config else {}
            return super().respell(config) | renamed

    monkeypatch.setattr(families, "FAMILIES", (*families.FAMILIES, Scaled))
    settings = {"architectures": ["ScaledForCausalLM"], "gain": 7, "sliding_window": 5}
    model = open_model(ModelSource(write_llama(tmp_path, SMALLEST_CONFIG | settings)))
    program = model.record(max_model_len=16)
    assert program.ops[0].scale == 7
    assert ("window=5" in format_program(program)) == (base is Windowed)


class Caps:
    logit_soft_cap = property(lambda self: self.final_logit_softcapping)
    score_soft_cap = property(lambda self: self.attn_logit_softcapping)


class HookedGemma2(Caps, Windowed, frozen=True, kw_only=True):
    """Gemma 2, written as version 0.1's guide said to."""

    architecture = "Gemma2ForCausalLM"
    model_type = "gemma2"

    tie_word_embeddings: bool = True
    query_pre_attn_scalar: float
    attn_logit_softcapping: float
    final_logit_softcapping: float

    embedding_scale = property(lambda self: math.sqrt(self.hidden_size))
    score_scale = property(lambda self: 1 / math.sqrt(self.query_pre_attn_scalar))

    @classmethod
    def respell(cls, config):
        return super().respell(config) | {"hidden_act": "gelu_pytorch_tanh"}

    def layer(self, plan: Plan, x: Rows, w, rope, window):
        mixed = self.attention(
            plan, self.norm(plan, x, w.input_layernorm), w.self_attn, rope, window
        )
        self.norm(plan, mixed, w.post_attention_layernorm, add_to=x)
        fed = self.mlp(plan, self.norm(plan, x, w.pre_feedforward_layernorm), w.mlp)
        self.norm(plan, fed, w.post_feedforward_layernorm, add_to=x)

    def norm_weight(self, w, width):
        return w.vector(width) + np.float32(1)

    def slides(self, layer):
        return layer % 2 == 0


class HookedQwen3(Llama, frozen=True, kw_only=True):
    architecture = "Qwen3ForCausalLM"
    model_type = "qwen3"
    norms_heads = True


@pytest.mark.parametrize(("case", "family"), [("gemma2", HookedGemma2), ("qwen3", HookedQwen3)])
def test_the_hooks_of_the_release_record_the_same_program(saved, monkeypatch, case, family):
    def records():
        return op_records(WeightPlan(saved(case).program(), "auto", None, False))

    expected = records()
    monkeypatch.setattr(families, "FAMILIES", (family,))
    assert records() == expected


def test_an_override_that_would_be_ignored_is_an_error():
    class Capped(Caps, Qwen3, frozen=True, kw_only=True):
        pass

    with pytest.raises(TypeError, match="Capped defines score_soft_cap"):
        families.define({}, {}, Capped)


def test_the_documented_family_records_what_the_page_says(tmp_path, monkeypatch):
    example, _ = Page(Path(__file__).parents[2] / "docs/adding-a-model.md").examples("python")
    names = {"__name__": __name__}
    exec(example, names)
    monkeypatch.setattr(families, "FAMILIES", (names["Sharp"],))
    config = SMALLEST_CONFIG | {"architectures": ["SharpForCausalLM"], "logit_scale": 3}
    norms = {f"model.layers.{layer}.self_attn.q_norm.weight": np.ones(64) for layer in range(2)}
    write_llama(tmp_path, config, llama_tensors(config) | norms)
    program = open_model(ModelSource(tmp_path)).record(16)
    assert program.ops[-1].scale == 3
    assert "norm x=b2[0:256] out=b2[0:256]" in format_program(program)
