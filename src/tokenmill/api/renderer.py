"""vLLM's `engine.renderer`, for scripts that tokenise a prompt before they add it."""

from collections.abc import Iterable

from tokenmill.api.prompts import Tokenization, read_prompt
from tokenmill.inputs import PromptType, TokensPrompt
from tokenmill.loading import LoadedModel


class Renderer:
    def __init__(self, model: LoadedModel) -> None:
        self._model = model

    def render_cmpl(self, prompts: Iterable[PromptType]) -> list[TokensPrompt]:
        return [
            TokensPrompt(
                prompt_token_ids=each.token_ids, prompt=each.text, cache_salt=each.cache_salt
            )
            for each in (read_prompt(self._model, prompt, Tokenization()) for prompt in prompts)
        ]
