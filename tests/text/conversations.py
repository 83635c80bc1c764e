"""Tools and a conversation that uses them, in OpenAI's shapes."""


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": f"<{name}> & é", "parameters": parameters}
    return {"type": "function", "function": function}


def call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def named(name):
    return {"type": "function", "function": {"name": name}}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


TOOLS = [tool("now"), tool("add", a={"type": "integer", "minimum": 0, "maximum": 99})]
WITH_CALLS = [
    user("What time is it, and what is 7 more?"),
    assistant(None, tool_calls=[call("call_1", "now", "{}"), call("call_2", "add", '{"a": 77}')]),
    {"role": "tool", "tool_call_id": "call_1", "content": "noon"},
    {"role": "tool", "tool_call_id": "call_2", "content": "eighty-four"},
    user("Thanks."),
]
