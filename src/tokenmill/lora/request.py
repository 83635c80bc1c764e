"""Names the LoRA adapter that a request is to run with."""

from dataclasses import dataclass, field


@dataclass(unsafe_hash=True)
class LoRARequest:
    """As in vLLM, two are equal if their names are."""

    lora_name: str
    lora_int_id: int = field(compare=False)
    lora_path: str = field(default="", compare=False)  # A folder, or a name on the Hub.
    base_model_name: str | None = field(default=None, compare=False, kw_only=True)
    load_inplace: bool = field(default=False, compare=False, kw_only=True)  # Read its files again.

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def path(self) -> str:
        return self.lora_path
