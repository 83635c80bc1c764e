"""Families that users define themselves, as docs/adding-a-model.md shows."""

from pathlib import Path

import numpy as np
import pytest

from tests.support.manual import Page
from tests.support.tiny_model import SMALLEST_CONFIG, llama_tensors, write_llama
from tokenmill.checkpoint.source import ModelSource
from tokenmill.models import families, open_model
from tokenmill.models.decoder import Decoder
from tokenmill.models.listing import format_program
from tokenmill.models.llama import Llama
from tokenmill.models.windowed import Windowed


@pytest.mark.parametrize("base", [Llama, Windowed])
def test_a_subclass_changes_defaults_and_renames_keys(base, tmp_path, monkeypatch):
    class Renamed(base, frozen=True, kw_only=True):
        architecture = "RenamedForCausalLM"
        model_type = "renamed"

        @classmethod
        def respell(cls, config):
            renamed = {"rms_norm_eps": config["epsilon"]} if "epsilon" in config else {}
            return super().respell(config) | renamed

    monkeypatch.setattr(families, "FAMILIES", (*families.FAMILIES, Renamed))
    settings = {"architectures": ["RenamedForCausalLM"], "epsilon": 0.25, "sliding_window": 5}
    model = open_model(ModelSource(write_llama(tmp_path, SMALLEST_CONFIG | settings)))
    program = model.record(max_model_len=16)
    assert program.ops[1].eps == 0.25
    assert ("window=5" in format_program(program)) == (base is Windowed)


@pytest.mark.parametrize("name", ["embedding_scale", "slides", "layer"])
@pytest.mark.parametrize(
    "base", [Windowed, *(f for f in families.FAMILIES if issubclass(f, Decoder))]
)
def test_an_override_that_would_be_ignored_is_an_error(base, name):
    mixin = type("Mixin", (), {name: 2.0})
    with pytest.raises(TypeError, match=f"Changed defines {name}.*write `record`"):

        class Changed(mixin, base, frozen=True, kw_only=True):
            pass


def test_a_family_with_its_own_pass_may_use_any_name():
    class Own(Decoder, frozen=True, kw_only=True):
        def record(self, builder, root, max_model_len):
            return self.embedding_scale

    class Scaled(Own, frozen=True, kw_only=True):
        embedding_scale = 2.0

    assert Scaled().record(None, None, 0) == 2.0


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
