"""Every field and type in the OpenAI SDK's requests has a decision. A new one fails here."""

import pytest
from openai.types.responses import InputTokenCountParams
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from tests.server.apis.sdk_types import examples, having_type, inside, unread, words
from tests.support.http_client import RESPONSES
from tokenmill.server.apis.responses import requests

REQUESTS = [ResponseCreateParamsStreaming, InputTokenCountParams]
ITEMS, TOOLS = inside(REQUESTS, "input"), inside(REQUESTS, "tools")
HI = {"role": "user", "content": "Hi"}

ITEM_TYPES = words(
    shown="""message reasoning function_call function_call_output custom_tool_call
    custom_tool_call_output tool_search_call tool_search_output additional_tools
    current_time_reminder""",
    noted="""apply_patch_call apply_patch_call_output clock_call clock_call_output
    code_interpreter_call computer_call computer_call_output file_search_call image_generation_call
    local_shell_call local_shell_call_output mcp_approval_request mcp_approval_response mcp_call
    mcp_list_tools program program_output reasoning_deadline shell_call shell_call_output
    video_metadata_call video_metadata_call_output video_read_call video_read_call_output
    web_search_call""",
    unshown="configuration_update",
    missing="item_reference",
    refused="compaction compaction_trigger",
)
PART_TYPES = words(
    shown="input_text output_text refusal",
    refused="input_image input_file input_audio input_video_reference",
)
TOOL_TYPES = words(
    shown="function custom namespace",
    noted="""clock code_interpreter file_search image_generation mcp programmatic_tool_calling
    web_search web_search_2025_08_26 web_search_preview web_search_preview_2025_03_11""",
    unshown="tool_search",
    refused="apply_patch computer computer_use_preview local_shell shell video_read",
)

# Fields that are accepted and not read. docs/reference/apis.md lists the hints;
# the rest change no answer.
UNREAD = {
    "request": words(
        accounts="access_programs safety_identifier service_tier storage_routing user",
        caching="prompt_cache_key prompt_cache_retention",
        framing="stream_options",
        only_with_what_is_refused_or_skipped="background_options image max_tool_calls",
        only_when_the_prompt_is_too_long="context_management",
        hints="personality",
    ),
    "reasoning": words(hints="generate_summary mode summary"),
    "text": {},
    "format": {},
    "cache": words(caching="comparison_response_id mode ttl"),
    "item": words(describes_the_past="async caller phase status"),
    "part": words(caching="prompt_cache_breakpoint", describes_the_past="annotations logprobs"),
    "tool": words(permits_only="async"),
    "choice": {},
}


def those(kinds, decisions, *wanted):
    return having_type(kinds, [name for name in decisions if decisions[name] in wanted])


def test_every_field_is_read_or_known_to_be_unread():
    text, choices = inside(REQUESTS, "text"), inside(REQUESTS, "tool_choice")
    parts = inside(having_type(ITEMS, ["message"]), "content")
    tools = those(TOOLS, TOOL_TYPES, "shown") + having_type(TOOLS, ["tool_search"])
    found = {
        "request": unread(REQUESTS, requests.ResponsesRequest),
        "reasoning": unread(inside(REQUESTS, "reasoning"), requests.ReasoningOptions),
        "text": unread(text, requests.TextOptions),
        "format": unread(inside(text, "format"), requests.SchemaFormat),
        "cache": unread(inside(REQUESTS, "prompt_cache_options"), requests.CacheOptions),
        "item": unread(those(ITEMS, ITEM_TYPES, "shown", "unshown"), requests.InputItem),
        "part": unread(those(parts, PART_TYPES, "shown"), requests.InputPart),
        "tool": unread(tools + inside(tools, "tools"), requests.Tool),
        "choice": unread(
            having_type(choices, ["function", "custom", "allowed_tools"]), requests.ToolChoice
        ),
    }
    assert found == {name: set(fields) for name, fields in UNREAD.items()}


@pytest.fixture
def outcome(thinker):
    """What becomes of the thing of type `name` in a request."""

    def count(**fields):
        return thinker.post(f"{RESPONSES}/input_tokens", {"input": [HI], **fields})

    def judge(name, **fields):
        call = count(**fields)
        if call.status == 200:
            return "unshown" if call.json() == without else "shown"
        message = call.error(call.status)["message"]
        if call.status == 404:
            return "missing"
        return "refused" if f"'{name}'" in message and "not supported" in message else message

    without = count().json()
    return judge


def test_every_type_of_item(outcome):
    found = {(name, outcome(name, input=[HI, item])) for name, item in examples(ITEMS)}
    assert found == {(name, what.replace("noted", "shown")) for name, what in ITEM_TYPES.items()}


def test_every_type_of_part_in_a_message(outcome):
    parts = examples(inside(having_type(ITEMS, ["message"]), "content"))
    found = {(name, outcome(name, input=[HI, HI | {"content": [part]}])) for name, part in parts}
    assert found == PART_TYPES.items()


def test_no_part_of_a_result_is_refused(outcome):
    results = having_type(ITEMS, ["function_call_output", "custom_tool_call_output"])
    result = {"type": "function_call_output", "call_id": "c1"}
    parts = examples(inside(results, "output"))
    assert {outcome(n, input=[HI, result | {"output": [part]}]) for n, part in parts} == {"shown"}


def test_every_type_of_tool(outcome):
    found = {(name, outcome(name, tools=[tool])) for name, tool in examples(TOOLS)}
    assert found == {(name, what.replace("noted", "shown")) for name, what in TOOL_TYPES.items()}


def test_only_the_clients_own_tools_can_be_forced(outcome):
    tools = [{"type": "function", "name": "x"}]
    choices = [(n, c | {"tools": tools}) for n, c in examples(inside(REQUESTS, "tool_choice"))]
    outcomes = {name: outcome(name, tools=tools, tool_choice=choice) for name, choice in choices}
    accepted = {name: what for name, what in outcomes.items() if what != "refused"}
    assert accepted == {"function": "shown", "custom": "shown", "allowed_tools": "shown"}
