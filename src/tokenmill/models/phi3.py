"""Phi-3, Phi-3.5 and Phi-4: Llama with fused projections, LongRoPE and partial rotation."""

from tokenmill.models.definition import Config, Epsilon, Length, Width
from tokenmill.models.module import Module, Projection
from tokenmill.models.rope import respell_rope
from tokenmill.models.windowed import Windowed


class Phi3(Windowed, frozen=True, kw_only=True):
    architecture = "Phi3ForCausalLM"
    model_type = "phi3"
    may_rotate_in_part = True

    vocab_size: Width = 32064
    hidden_size: Width = 3072
    intermediate_size: Width = 8192
    rms_norm_eps: Epsilon = 1e-5
    max_position_embeddings: Length = 4096
    original_max_position_embeddings: Length | None = 4096
    sliding_window: Length | None = None

    def qkv(self, w: Module) -> list[Projection]:
        fused = w.qkv_proj.projection(sum(self.qkv_widths), self.hidden_size)
        return fused.split(*self.qkv_widths)

    def gate_and_up(self, w: Module) -> list[Projection]:
        width = self.intermediate_size
        return w.gate_up_proj.projection(2 * width, self.hidden_size).split(width, width)

    @classmethod
    def respell(cls, config: Config) -> Config:
        return respell_rope(config, aliases={"su": "longrope", "yarn": "longrope"})
