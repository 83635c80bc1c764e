"""`input` or `messages`, as prompts for a pooling model."""

from collections.abc import Sequence

from tokenmill.api.failures import naming_prompt
from tokenmill.exceptions import VLLMValidationError
from tokenmill.server.apis.fields import as_prompts
from tokenmill.server.apis.openai.chat_tools import read_history
from tokenmill.server.apis.pooling.requests import InputFields
from tokenmill.server.jobs.build import chat_turn
from tokenmill.server.jobs.request import ChatRequest
from tokenmill.server.limits import MAX_TEXTS
from tokenmill.server.model import ServedModel

_FOREIGN_IDS = (
    "They may be another tokenizer's: LangChain's OpenAIEmbeddings sends tiktoken's ids unless it "
    "is given check_embedding_ctx_length=False."
)


def read_input(model: ServedModel, wire: InputFields) -> Sequence[str | list[int]]:
    if (wire.input is None) == (wire.messages is None):
        raise VLLMValidationError("Give either input or messages.", parameter="input")
    if wire.input is not None:
        prompts = as_prompts(wire.input, "input", MAX_TEXTS)
        if isinstance(prompts[0], list):
            _check_ids(model, prompts, wire.add_special_tokens)
        return prompts
    request = ChatRequest(
        messages=read_history(wire.messages or []),
        chat_template=wire.chat_template,
        template_kwargs=wire.chat_template_kwargs,
        add_generation_prompt=bool(wire.add_generation_prompt),
        continue_final_message=bool(wire.continue_final_message),
    )
    return [chat_turn(model, request).prompt]


def _check_ids(model: ServedModel, prompts: list[list[int]], add_special: bool | None) -> None:
    """Another tokenizer's ids give vectors that look sound and find nothing."""
    size = model.llm.model_config.vocab_size
    for index, ids in enumerate(prompts):
        if (largest := max(ids, default=0)) >= size:
            with naming_prompt(index, among_many=len(prompts) > 1):
                raise VLLMValidationError(
                    f"input has the token id {largest}, but this model's ids end at {size - 1}. "
                    + _FOREIGN_IDS,
                    parameter="input",
                )
    if add_special is False or model.llm.args.skip_tokenizer_init:
        return
    frame = set(model.llm.get_tokenizer().encode(""))  # Such as [CLS] and [SEP].
    if frame and frame.isdisjoint(prompts[0]):
        model.warn_once(f"Token ids were sent without the model's special tokens. {_FOREIGN_IDS}")
