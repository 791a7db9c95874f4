"""Brings a chat into one form, whether OpenAI's format, ShareGPT's or a table held it."""

import json
from typing import Any

from ruda_compile.cli.data.fields import plain
from ruda_compile.cli.data.images import IMAGE, is_image_part
from ruda_compile.cli.data.values import checked_string, is_blank, parsed, shown
from ruda_compile.errors import UsageError

Message = dict[str, Any]
SYSTEM, USER, ASSISTANT, TOOL = "system", "user", "assistant", "tool"
REASONING = "reasoning_content"
_CALLERS = ("function_call", "tool_call")
_ROLES = {
    "human": USER,
    **dict.fromkeys(("gpt", "model", "bot", "chatgpt", "ai", *_CALLERS), ASSISTANT),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), TOOL),
}
_KEYS = {
    "from": "role",
    "value": "content",
    "refusal": "content",
    **dict.fromkeys(("reasoning", "thinking"), REASONING),
    **dict.fromkeys(("train", "training", "loss"), "weight"),
    "function_call": "tool_calls",
}
_FORM = 'Write a list such as [{"role": "user", "content": "..."}, {"role": "assistant", ...}].'


def is_message_list(items: Any) -> bool:
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        return False
    keys = [{_KEYS.get(plain(name), plain(name)) for name in item} for item in items]
    return all("role" in own for own in keys) and any("content" in own for own in keys)


def message_list(value: Any, field: str, place: str) -> list[Any]:
    value = parsed(value, place)
    columns = list(value.values()) if isinstance(value, dict) else []
    if columns and all(isinstance(each, list) and len(each) == len(columns[0]) for each in columns):
        # `datasets` keeps a Sequence of objects as an object of lists.
        value = [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
    if is_blank(value):
        return []
    if not isinstance(value, list):
        raise UsageError(f"{place}: {field!r} is {shown(value)}, not a list of messages. {_FORM}")
    return [parsed(item, place) for item in value]


def has_filled_keys(items: list[Any]) -> bool:
    """Parquet gives each object the keys of all the others, as nulls. Nobody gives a user null calls."""
    users = (item for item in items if isinstance(item, dict) and item.get("role") == USER)
    return any(None in item.values() for item in users)


def usual_messages(items: list[Any], place: str, filled: bool) -> list[Message]:
    messages = [
        _message(_without_nulls(item) if filled else item, f"{place}, message {number}")
        for number, item in enumerate(items, 1)
    ]
    _link_results(messages)
    return messages


def usual_tools(value: Any, place: str, filled: bool) -> list[Any] | None:
    tools = parsed(_without_nulls(value) if filled else value, place)
    if is_blank(tools):
        return None
    tools = [parsed(tool, place) for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise UsageError(f"{place}: the tools are {shown(value)}. Give a list of JSON schemas.")
    # ShareGPT's are bare functions.
    functions = (tool.get("function", {k: v for k, v in tool.items() if k != "type"}) for tool in tools)
    return [
        {"type": "function", "function": function} if tool.get("type", "function") == "function" else tool
        for tool, function in zip(tools, functions, strict=True)
    ]


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(part) for key, part in value.items() if part is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _message(item: Any, place: str) -> Message:
    message: Message = {}
    for name, value in item.items() if isinstance(item, dict) else ():
        key = _KEYS.get(plain(name), plain(name))
        if is_blank(message.get(key)) and (not is_blank(value) or (key == "content" and value is not None)):
            message[key] = value
        elif not is_blank(value) and value != message[key]:
            raise UsageError(f"{place}: two of its keys give the {key}, and differ. Keep one.")
    speaker = message.get("role")
    if not isinstance(speaker, str) or message.keys().isdisjoint(("content", "tool_calls", REASONING)):
        raise UsageError(f"{place}: {shown(item)} lacks a role or a content. {_FORM}")
    message["role"] = _ROLES.get(plain(speaker), plain(speaker))
    if plain(speaker) in _CALLERS and "tool_calls" not in message:
        message["tool_calls"] = message.pop("content", None)
    if "tool_calls" in message:
        calls = parsed(message["tool_calls"], place)
        message["tool_calls"] = [
            _call(call, place) for call in (calls if isinstance(calls, list) else [calls])
        ]
    message["content"] = _content(message, place)
    if REASONING in message:
        message[REASONING] = checked_string(message[REASONING], "the reasoning", place)
    if message.get("weight", 1) not in (0, 1):
        raise UsageError(
            f"{place}: the weight is {shown(message['weight'])}. Give 1 to learn it, or 0 not to."
        )
    if message.get("weight", 1):
        message.pop("weight", None)
    return message


def _content(message: Message, place: str) -> str:
    content = message.get("content", "")
    are_parts = isinstance(content, list) and all(
        isinstance(part, dict) and ("type" in part or "text" in part) for part in content
    )
    if message["role"] == TOOL and not isinstance(content, str) and not (are_parts and _are_texts(content)):
        return json.dumps(content, ensure_ascii=False, default=str)
    if not are_parts:
        return checked_string(content, "the content", place)
    texts = []
    for part in content:
        if is_image_part(part):
            texts.append(IMAGE)
        elif isinstance(part.get("text"), str):
            texts.append(checked_string(part["text"], "a part", place))
        elif isinstance(part.get("thinking"), str):
            message[REASONING] = message.get(REASONING, "") + part["thinking"]
        else:
            raise UsageError(
                f"{place}: it has a part of type {shown(part.get('type'))}, and only text and images are "
                "read. Remove such records; give a call as `tool_calls`, and its result as a message of the "
                "role tool."
            )
    return "".join(texts)


def _are_texts(parts: list[dict[str, Any]]) -> bool:
    return all(part.get("type") == "text" or is_image_part(part) for part in parts)


def _call(item: Any, place: str) -> dict[str, Any]:
    call = parsed(item, place)
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UsageError(
            f'{place}: the call is {shown(item)}. Write {{"name": "...", "arguments": {{...}}}}.'
        )
    given = function.get("arguments", function.get("parameters"))
    arguments = {} if is_blank(given) else parsed(given, place)
    if not isinstance(arguments, dict):
        raise UsageError(f"{place}: the call's arguments are {shown(given)}. Give a JSON object.")
    usual = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return usual | ({"id": str(call["id"])} if call.get("id") else {})


def call_id(number: int) -> str:
    """Mistral's templates take only nine letters and digits."""
    return f"call{number:05}"


def _link_results(messages: list[Message]) -> None:
    """Give each call an id, and each result the id and the name of its call, which some templates need."""
    waiting: dict[str, str] = {}
    count = 0
    for message in messages:
        if message["role"] == ASSISTANT:
            waiting = {}
        for call in message.get("tool_calls", ()):
            count += 1
            waiting[call.setdefault("id", call_id(count))] = call["function"]["name"]
        if message["role"] == TOOL and waiting:
            own = message["tool_call_id"] = str(message.get("tool_call_id", next(iter(waiting))))
            if own in waiting:
                message.setdefault("name", waiting.pop(own))
