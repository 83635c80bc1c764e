"""The settings and tensors that a GGUF file has for a mixture of experts."""

from tokenmill.models.definition import Count
from tokenmill.models.gguf.settings import Settings


def take_experts(settings: Settings) -> tuple[int, int]:
    """How many experts there are, and how many a token goes to. Call it before `decoder_config`."""
    return settings.take("expert_count", Count), settings.take("expert_used_count", Count)


def expert_names(
    module: str, router: str, *, shared: bool = False, bias: bool = False
) -> dict[str, str]:
    """Names within a layer. `module` holds the experts, and is "" if the layer itself does."""
    prefix = module and f"{module}."
    names = {"ffn_gate_inp.weight": f"{router}.weight"}
    if shared:
        names["ffn_gate_inp_shexp.weight"] = f"{prefix}shared_expert_gate.weight"
    if bias:
        names["ffn_gate_inp.bias"] = f"{router}.bias"
    else:
        names["ffn_gate_up_exps.weight"] = f"{prefix}experts.gate_up_proj"
    for part in "gate", "up", "down":
        names[f"ffn_{part}_exps.weight"] = f"{prefix}experts.{part}_proj"
        if shared:
            names[f"ffn_{part}_shexp.weight"] = f"{prefix}shared_expert.{part}_proj.weight"
        if bias:
            names[f"ffn_{part}_exps.bias"] = f"{prefix}experts.{part}_proj_bias"
    return names
