"""vLLM's `engine.renderer`, for scripts that tokenise a prompt before they add it."""

from collections.abc import Iterable

from tokenmill.api.prompts import Tokenization, read_prompt, salt_of
from tokenmill.inputs import PromptType, TokensPrompt
from tokenmill.loading import LoadedModel


class Renderer:
    def __init__(self, model: LoadedModel) -> None:
        self._model = model

    def render_cmpl(self, prompts: Iterable[PromptType]) -> list[TokensPrompt]:
        return list(map(self._render, prompts))

    def _render(self, given: PromptType) -> TokensPrompt:
        prompt, salt = read_prompt(self._model, given, Tokenization()), salt_of(given)
        ids = list(prompt.token_ids)
        return TokensPrompt(prompt_token_ids=ids, prompt=prompt.text, cache_salt=salt)
