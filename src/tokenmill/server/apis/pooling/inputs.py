"""`input` or `messages`, as prompts for a pooling model."""

from collections.abc import Sequence

from tokenmill.api.failures import naming_prompt
from tokenmill.api.pooling.templates import Template
from tokenmill.api.pooling.texts import Rendered, is_framed, model_prompt
from tokenmill.checkpoint.sentence_transformers.transformer import ChatSettings
from tokenmill.exceptions import VLLMValidationError
from tokenmill.models.pooling.pooler import Pooler
from tokenmill.pooling_params import PoolingParams
from tokenmill.server.apis.fields import as_prompts, refuse_if_set
from tokenmill.server.apis.openai.chat_tools import read_history
from tokenmill.server.apis.pooling.requests import EmbeddingRequest, InputFields
from tokenmill.server.jobs.build import check_template
from tokenmill.server.limits import MAX_TEXTS
from tokenmill.server.model import ServedModel
from tokenmill.text.tokenizer.frames import Frame
from tokenmill.utils import checks

_FOREIGN_IDS = (
    "They may be another tokenizer's: LangChain's OpenAIEmbeddings sends tiktoken's ids unless it "
    "is given check_embedding_ctx_length=False."
)
_CHAT_FIELDS = (
    "chat_template",
    "chat_template_kwargs",
    "add_generation_prompt",
    "continue_final_message",
)
_TIKTOKEN_SIZE = 100_277  # Of cl100k_base, which LangChain uses for a model that it does not know.


def read_input(model: ServedModel, wire: InputFields, params: PoolingParams) -> Sequence[object]:
    if (wire.input is None) == (wire.messages is None):
        raise VLLMValidationError("Give either input or messages.", parameter="input")
    pooler = model.llm.model_config.pooling
    assert pooler is not None
    if wire.input is None:
        return [_conversation(model, pooler, wire, params)]
    refuse_if_set(wire, dict.fromkeys(_CHAT_FIELDS, "it applies only to messages"))
    prompts = as_prompts(wire.input, "input", MAX_TEXTS)
    if all_ids := [prompt for prompt in prompts if isinstance(prompt, list)]:
        _check_ids(model, pooler, wire, all_ids)
    return prompts


def _conversation(
    model: ServedModel, pooler: Pooler, wire: InputFields, params: PoolingParams
) -> Rendered:
    """A model that was made from a chat model has its own defaults, and its prompt as a message."""
    messages, chat = read_history(wire.messages or []), pooler.text.chat or ChatSettings()
    if pooler.text.chat and (prompt := model_prompt(pooler, params)):
        messages = [{"role": "system", "content": prompt}, *messages]
    elif wire.prompt_name is not None and not pooler.text.chat:
        checks.refuse("prompt_name", "left out beside messages for this model", wire.prompt_name)
    endings = wire.add_generation_prompt, wire.continue_final_message
    if endings == (None, None):
        endings = chat.add_generation_prompt, chat.continue_final_message
    check_template(model, wire.chat_template)
    defaults = {**chat.variables, **model.settings.default_chat_template_kwargs}
    turn = model.dialect.prepare(
        messages,
        chat_template=wire.chat_template or _given_template(model) or chat.template,
        template_kwargs=defaults | (wire.chat_template_kwargs or {}),
        add_generation_prompt=bool(endings[0]),
        continue_final_message=bool(endings[1]),
    )
    return Rendered(turn.prompt)


def _given_template(model: ServedModel) -> str | None:
    return model.llm.get_tokenizer().get_chat_template() if model.llm.args.chat_template else None


def _check_ids(
    model: ServedModel, pooler: Pooler, wire: InputFields, prompts: list[list[int]]
) -> None:
    """Another tokenizer's ids give vectors that look sound and find nothing."""
    size = model.llm.model_config.vocab_size
    trusts = wire.add_special_tokens is False or model.llm.args.skip_tokenizer_init
    frame = None if trusts else _frame(model, pooler)
    if frame is not None and not _tells_from_tiktoken(frame) and _has_langchains_form(wire):
        raise _foreign("cannot be checked, since this model has too few special tokens to go by")
    for index, ids in enumerate(prompts):
        with naming_prompt(index, among_many=len(prompts) > 1):
            if (largest := max(ids, default=0)) >= size:
                raise VLLMValidationError(
                    f"input has the token id {largest}, but this model's ids end at {size - 1}. "
                    + _FOREIGN_IDS,
                    parameter="input",
                )
            checks.token_ids("input", [min(ids, default=0)], size)
            if ids and frame is not None and not is_framed(ids, frame):
                raise _foreign("lack the special tokens that this model puts around every text")


def _has_langchains_form(wire: InputFields) -> bool:
    is_nested = isinstance(wire.input, list) and isinstance(wire.input[0], list)
    return is_nested and isinstance(wire, EmbeddingRequest) and wire.encoding_format == "base64"


def _frame(model: ServedModel, pooler: Pooler) -> Frame:
    """What the model has around every text."""
    tokenizer = model.llm.get_tokenizer()
    if chat := pooler.text.chat:
        template = Template(tokenizer, _given_template(model), chat, ("user",), "")
        return Frame(after=tuple(template.suffix[-2:]))
    return tokenizer.frame if pooler.text.add_special_tokens else Frame()


def _tells_from_tiktoken(frame: Frame) -> bool:
    """One low id could be chance, since tiktoken's first ones are punctuation."""
    return len(frame) > 1 or any(id_ >= _TIKTOKEN_SIZE for id_ in (*frame.before, *frame.after))


def _foreign(fault: str) -> VLLMValidationError:
    return VLLMValidationError(
        f"The token ids of input {fault}. {_FOREIGN_IDS} If they are the model's own, set "
        "add_special_tokens to false to have them taken as they are.",
        parameter="input",
    )
