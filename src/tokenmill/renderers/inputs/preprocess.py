"""vLLM's import path for `parse_model_prompt`."""

from collections.abc import Mapping
from typing import Any

from tokenmill.api.prompts import prompt_fields
from tokenmill.inputs import PromptType


def parse_model_prompt(model_config: object, prompt: PromptType) -> Mapping[str, Any]:
    """The prompt as a dict. Every model here takes the same forms."""
    return prompt_fields(prompt)
