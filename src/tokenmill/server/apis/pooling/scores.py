"""POST /score and /v1/rerank, with their aliases: a number for each query and document."""

import functools
from collections.abc import Iterator, Mapping, Sequence

from tokenmill.exceptions import VLLMValidationError
from tokenmill.outputs import ScoringRequestOutput
from tokenmill.server.apis.fields import read_label, read_priority, refuse_if_set
from tokenmill.server.apis.openai.errors import OPENAI_ERRORS
from tokenmill.server.apis.openai.writer import lazily
from tokenmill.server.apis.pooling import replies, requests, translate
from tokenmill.server.apis.serializing import serialize
from tokenmill.server.http.endpoint import JsonEndpoint, RequestHead
from tokenmill.server.jobs.build import check_template
from tokenmill.server.jobs.pooling import PoolingJob, Write
from tokenmill.server.model import ServedModel, Task
from tokenmill.server.service import Service
from tokenmill.utils import checks


def _score(service: Service, wire: requests.ScoreRequest, head: RequestHead) -> PoolingJob:
    model, label = service.pick(wire.model, Task.SCORE), read_label(wire, head, "score-")
    own_score = "a pair's score is the model's own"
    refuse_if_set(wire, {"label_token_ids": own_score, "item_first": own_score})
    names = {
        "queries": translate.one_name_of(wire, "queries", "text_1", "data_1"),
        "documents": translate.one_name_of(wire, "documents", "items", "text_2", "data_2"),
    }
    queries, documents = (_texts(wire, name) for name in names.values())

    def write(outputs: Sequence[ScoringRequestOutput], num_tokens: int) -> Iterator[bytes]:
        entries = (replies.Score(i, "score", each.outputs.score) for i, each in enumerate(outputs))
        return translate.listing(model, label, entries, num_tokens)

    return _job(model, wire, head, label, queries, documents, write, names)


def _rerank(service: Service, wire: requests.RerankRequest, head: RequestHead) -> PoolingJob:
    model, label = service.pick(wire.model, Task.SCORE), read_label(wire, head, "rerank-")
    reasons = {
        "return_embeddings": "/v1/embeddings gives them",
        "max_doc_length": "use max_tokens_per_doc",
    }
    refuse_if_set(wire, reasons)
    if wire.rank_fields not in (None, [], ["text"]):
        checks.refuse("rank_fields", "only text, so join a document's fields", wire.rank_fields)
    if (wire.max_chunks_per_doc or 1) > 1:
        expected = "1, since a document is scored whole; see max_tokens_per_doc"
        checks.refuse("max_chunks_per_doc", expected, wire.max_chunks_per_doc)
    top_n = getattr(wire, translate.one_name_of(wire, "top_n", "top_k")) or None
    documents, echoes = _texts(wire, "documents"), wire.return_documents is not False

    def write(outputs: Sequence[ScoringRequestOutput], num_tokens: int) -> Iterator[bytes]:
        scores = [output.outputs.score for output in outputs]
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[:top_n]
        results = lazily(
            replies.Ranked(i, scores[i], replies.Document(documents[i]) if echoes else None)
            for i in best
        )
        usage = replies.RerankUsage(num_tokens, num_tokens)
        return serialize(replies.Ranking(label, model.name, model.fingerprint, usage, results))

    names = {"queries": "query", "documents": "documents"}
    return _job(model, wire, head, label, _texts(wire, "query"), documents, write, names)


def _texts(wire: requests.PairFields, name: str) -> list[str]:
    given = getattr(wire, name)
    if given is None:
        raise VLLMValidationError(f"{name} is missing.", parameter=name)
    items = given if isinstance(given, list) else [given]
    if any(isinstance(item, requests.TextObject) and item.image for item in items):
        raise VLLMValidationError(f"{name}: images are not supported.", parameter=name)
    return [item if isinstance(item, str) else item.text for item in items]


def _job(
    model: ServedModel,
    wire: requests.PairFields,
    head: RequestHead,
    label: str,
    queries: list[str],
    documents: list[str],
    write: Write,
    wire_names: Mapping[str, str],
) -> PoolingJob:
    translate.check_common(wire)
    refuse_if_set(wire, {"chat_template_kwargs": "a pair is written as the model was trained on"})
    check_template(model, wire.chat_template)
    compute = functools.partial(
        model.llm.score,
        queries,
        documents,
        label,
        read_priority(wire, head),
        pooling_params=translate.pooling_params(wire),
        tokenization_kwargs=translate.tokenization_kwargs(wire),
        max_tokens_per_query=wire.max_tokens_per_query or None,
        max_tokens_per_doc=wire.max_tokens_per_doc or None,
        chat_template=wire.chat_template,
        cache_salt=wire.cache_salt,
        lora_request=model.lora,
    )
    names = {"prompt": wire_names["documents"], **wire_names}
    return PoolingJob(model, len(queries) + len(documents), compute, write, names)


SCORE = tuple(
    JsonEndpoint(
        path=path,
        summary="Score pairs of a query and a document",
        takes=requests.ScoreRequest,
        handler=_score,
        gives=replies.Listing[replies.Score],
        errors=OPENAI_ERRORS,
    )
    for path in ("/score", "/v1/score")
)
RERANK = tuple(
    JsonEndpoint(
        path=path,
        summary="Sort documents by how well they answer a query",
        takes=requests.RerankRequest,
        handler=_rerank,
        gives=replies.Ranking,
        errors=OPENAI_ERRORS,
    )
    for path in ("/v1/rerank", "/rerank", "/v2/rerank")
)
