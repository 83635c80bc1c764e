"""Every field and type in the Anthropic SDK's requests has a decision. A new one fails here."""

import re

import pytest
from anthropic.types import MessageCountTokensParams, message_create_params
from anthropic.types.beta import message_create_params as beta_create_params

from tests.server.apis.sdk_types import examples, having_type, inside, unread, words
from tests.support.http_client import MESSAGES
from tokenmill.server.apis.anthropic import requests

REQUESTS = [
    message_create_params.MessageCreateParamsStreaming,
    beta_create_params.MessageCreateParamsStreaming,
    MessageCountTokensParams,
]
TURNS, TOOLS = inside(REQUESTS, "messages"), inside(REQUESTS, "tools")
BLOCKS = inside(TURNS, "content")
HI = {"role": "user", "content": "Hi"}

BLOCK_TYPES = words(
    shown="text search_result thinking tool_use tool_result tool_addition tool_removal",
    noted="""advisor_tool_result bash_code_execution_tool_result code_execution_tool_result
    mcp_tool_listing mcp_tool_result mcp_tool_use server_tool_use tool_search_tool_result
    text_editor_code_execution_tool_result web_fetch_tool_result web_search_tool_result""",
    unshown="fallback redacted_thinking",
    refused="compaction container_upload document image",  # A document of plain text is shown.
)
TOOL_TYPES = words(  # Without the dates of their versions.
    shown="custom",
    noted="advisor code_execution mcp_toolset wait web_fetch web_search",
    unshown="tool_search_tool_bm25 tool_search_tool_regex",
    refused="bash browser_toolset computer computer_toolset memory text_editor",
)
ROLES = words(assistant="thinking redacted_thinking tool_use", system="tool_addition tool_removal")

# Fields that are accepted and not read. docs/reference/apis.md lists the hints;
# the rest change no answer.
UNREAD = {
    "request": words(
        accounts="""billing_policy inference_geo metadata service_tier speed user_profile_id
        workspace_id""",
        caching="cache_control diagnostics",
        headers="betas",
        only_when_a_model_declines="fallback_credit_token fallbacks",
        hints="context_management server_timeout_minutes",
    ),
    "turn": {},
    "block": words(caching="cache_control", describes_the_past="caller toolset_name"),
    "tool": words(caching="cache_control"),
    "choice": {},
    "thinking": words(signatures_are_not_checked="block_binding", hints="budget_tokens"),
    "output": words(hints="task_budget"),
}


def test_every_field_is_read_or_known_to_be_unread():
    shown = ["document", *(name for name, what in BLOCK_TYPES.items() if what == "shown")]
    found = {
        "request": unread(REQUESTS, requests.MessagesRequest),
        "turn": unread(TURNS, requests.InputMessage),
        "block": unread(having_type(BLOCKS, shown), requests.InputBlock),
        "tool": unread([k for k in TOOLS if "input_schema" in k.__annotations__], requests.Tool),
        "choice": unread(inside(REQUESTS, "tool_choice"), requests.ToolUseChoice),
        "thinking": unread(inside(REQUESTS, "thinking"), requests.ThinkingOptions),
        "output": unread(inside(REQUESTS, "output_config"), requests.OutputConfig),
    }
    assert found == {name: set(fields) for name, fields in UNREAD.items()}


@pytest.fixture
def outcome(thinker):
    """What becomes of the thing of type `name` in a request."""

    def count(*turns, **fields):
        body = {"model": "tiny", "messages": [HI, *turns, HI], **fields}
        return thinker.post(f"{MESSAGES}/count_tokens", body)

    def judge(name, *turns, **fields):
        call = count(*turns, **fields)
        if call.status == 200:
            return "unshown" if call.json() == without else "shown"
        message = call.json(400)["error"]["message"]
        return "refused" if f"'{name}' is not supported" in message else message

    without = count().json()
    return judge


def test_every_type_of_block(outcome):
    found = {
        (name, outcome(name, {"role": ROLES.get(name, "user"), "content": [block]}))
        for name, block in examples(BLOCKS)
    }
    assert found == {(name, what.replace("noted", "shown")) for name, what in BLOCK_TYPES.items()}


def test_no_block_in_a_result_is_refused(outcome):
    result = {"type": "tool_result", "tool_use_id": "c1"}
    found = {
        outcome(name, HI | {"content": [result | {"content": [block]}]})
        for name, block in examples(inside(having_type(BLOCKS, ["tool_result"]), "content"))
    }
    assert found == {"shown"}


def test_every_type_of_tool(outcome):
    found = {(re.sub(r"_\d{8}$", "", n), outcome(n, tools=[tool])) for n, tool in examples(TOOLS)}
    assert found == {(name, what.replace("noted", "shown")) for name, what in TOOL_TYPES.items()}


def test_every_type_of_choice_and_of_thinking(outcome):
    tools = [{"name": "x", "input_schema": {}}]
    for field in ("tool_choice", "thinking"):
        for name, value in examples(inside(REQUESTS, field)):
            assert outcome(name, tools=tools, **{field: value}) == "shown"
