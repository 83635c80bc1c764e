"""POST /v1/responses."""

import functools

from tokenmill.server.apis.openai.chat_job import chat_job
from tokenmill.server.apis.openai.errors import OPENAI_ERRORS
from tokenmill.server.apis.openai.translate import label_of
from tokenmill.server.apis.responses.replies import Response, ResponseEvent
from tokenmill.server.apis.responses.requests import ResponsesRequest
from tokenmill.server.apis.responses.translate import SPELLINGS, as_chat
from tokenmill.server.apis.responses.writer import ResponsesWriter
from tokenmill.server.http.endpoint import Headers, JsonEndpoint
from tokenmill.server.jobs.job import Job
from tokenmill.server.service import Service


def _job(service: Service, wire: ResponsesRequest, headers: Headers) -> Job:
    chat = as_chat(wire)
    label = label_of("resp_", chat, headers)
    new_writer = functools.partial(ResponsesWriter, wire, label, service.model_names[0])
    return chat_job(service, chat, headers, label, new_writer, SPELLINGS)


RESPONSES = JsonEndpoint(
    path="/v1/responses",
    summary="Answer a conversation, in OpenAI's Responses format",
    takes=ResponsesRequest,
    handler=_job,
    gives=Response,
    streams=ResponseEvent,
    errors=OPENAI_ERRORS,
)
