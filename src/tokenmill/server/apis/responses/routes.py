"""POST /v1/responses."""

import functools

from tokenmill.server.apis.openai.errors import OPENAI_ERRORS
from tokenmill.server.apis.responses.replies import Response, ResponseEvent
from tokenmill.server.apis.responses.requests import ResponsesRequest
from tokenmill.server.apis.responses.translate import as_chat
from tokenmill.server.apis.responses.writer import ResponsesWriter
from tokenmill.server.http.endpoint import JsonEndpoint, RequestHead
from tokenmill.server.jobs.build import chat_job
from tokenmill.server.jobs.job import Job
from tokenmill.server.service import Service


def _job(service: Service, wire: ResponsesRequest, head: RequestHead) -> Job:
    service.check_model(wire.model)
    request = as_chat(wire, head)
    label, model = request.options.label, service.model_names[0]
    return chat_job(service, request, functools.partial(ResponsesWriter, wire, label, model))


RESPONSES = JsonEndpoint(
    path="/v1/responses",
    summary="Answer a conversation, in OpenAI's Responses format",
    takes=ResponsesRequest,
    handler=_job,
    gives=Response,
    streams=ResponseEvent,
    errors=OPENAI_ERRORS,
)
