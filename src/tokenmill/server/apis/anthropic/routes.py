"""POST /v1/messages and /v1/messages/count_tokens."""

from tokenmill.server.apis.anthropic.errors import ANTHROPIC_ERRORS
from tokenmill.server.apis.anthropic.replies import Message, MessageEvent, TokenCount
from tokenmill.server.apis.anthropic.requests import CountRequest, MessagesRequest
from tokenmill.server.apis.anthropic.translate import SPELLINGS, as_chat
from tokenmill.server.apis.anthropic.writer import MessagesWriter
from tokenmill.server.apis.openai.chat_job import chat_job, chat_turn
from tokenmill.server.apis.openai.translate import label_of
from tokenmill.server.apis.tokenization import check_text_size
from tokenmill.server.http.endpoint import Content, Headers, JsonEndpoint
from tokenmill.server.jobs.job import Job
from tokenmill.server.service import Service


def _job(service: Service, wire: MessagesRequest, headers: Headers) -> Job:
    chat = as_chat(wire)
    label = label_of("msg_", chat, headers)
    writer = MessagesWriter(wire, label, service.model_names[0])
    return chat_job(service, chat, headers, label, lambda _: writer, SPELLINGS)


def _count(service: Service, wire: CountRequest, _: Headers) -> Content:
    """Also counts a prompt that is too long to answer, which is how a client finds that out."""
    service.check_model(wire.model)
    prompt = chat_turn(service, as_chat(wire)).prompt
    check_text_size(prompt, "messages")
    tokens = service.llm.get_tokenizer().encode(prompt, add_special_tokens=False)
    return Content.of(TokenCount(len(tokens)))


MESSAGES = JsonEndpoint(
    path="/v1/messages",
    summary="Answer a conversation, in Anthropic's Messages format",
    takes=MessagesRequest,
    handler=_job,
    gives=Message,
    streams=MessageEvent,
    errors=ANTHROPIC_ERRORS,
)
COUNT_TOKENS = JsonEndpoint(
    path="/v1/messages/count_tokens",
    summary="Count the tokens of a Messages request's prompt",
    takes=CountRequest,
    handler=_count,
    gives=TokenCount,
    errors=ANTHROPIC_ERRORS,
)
