"""Restate a Messages or Responses request as a chat completion, the only form that llama-server will render.

The result serves only to look a prompt up. The server gets the original request, and compares its tokens with the
slot's, so a restatement that differs from the server's own can cost a hit but cannot change an answer.

Each function raises LookupError, TypeError or AttributeError for a request that is malformed.
"""

from __future__ import annotations

import json
import re
from typing import Any

Json = dict[str, Any]


def from_messages(body: Json) -> Json:
    """Restate a request in the form of Anthropic's Messages API."""
    messages = []
    if body.get("system") is not None:
        # Claude Code opens with a checksum that differs for each request, and which llama-server blanks out.
        system = re.sub(r"^(x-anthropic-billing-header:.*?cch=).{5};", r"\1fffff;", _joined_text(body["system"]))
        messages.append({"role": "system", "content": system})
    for message in body["messages"]:
        if isinstance(message["content"], str):
            messages.append(message)
        else:
            messages += _messages_of_blocks(message["role"], message["content"])

    chat: Json = {"messages": messages, "chat_template_kwargs": body.get("chat_template_kwargs", {})}
    if body.get("tools"):
        chat["tools"] = [
            _tool(
                {
                    "name": tool["name"],
                    "description": tool.get("description", ""),
                    "parameters": tool.get("input_schema", {}),
                }
            )
            for tool in body["tools"]
        ]
    if "effort" in body.get("output_config", {}):
        chat["reasoning_effort"] = body["output_config"]["effort"]
    return chat


def _messages_of_blocks(role: str, blocks: list[Json]) -> list[Json]:
    """Return a message of all the blocks but the tools' results, and then a message for each of those."""
    message: Json = {}
    results = []
    for block in blocks:
        if block["type"] == "thinking":
            message["reasoning_content"] = message.get("reasoning_content", "") + block["thinking"]
        elif block["type"] == "tool_use":
            arguments = json.dumps(block["input"], ensure_ascii=False, separators=(",", ":"))
            message.setdefault("tool_calls", []).append(_tool_call(block["id"], block["name"], arguments))
        elif block["type"] == "tool_result":
            results.append(_tool_result(block["tool_use_id"], _joined_text(block.get("content", ""))))
        elif block["type"] == "image":
            message.setdefault("content", []).append(_image(block["source"].get("data") or block["source"]["url"]))
        else:
            message.setdefault("content", []).append(block)
    return [{"role": role, "content": ""} | message, *results] if message else results


def from_responses(body: Json) -> Json:
    """Restate a request in the form of OpenAI's Responses API."""
    messages: list[Json] = []
    if "instructions" in body:
        messages.append({"role": "system", "content": body["instructions"] or ""})
    if isinstance(body["input"], str):
        messages.append({"role": "user", "content": body["input"]})
    else:
        for item in body["input"]:
            _add_item(messages, item)

    chat: Json = {"messages": messages, "chat_template_kwargs": body.get("chat_template_kwargs", {})}
    functions = [tool for tool in body.get("tools") or [] if tool["type"] == "function"]
    if functions:
        chat["tools"] = [
            _tool({key: value for key, value in tool.items() if key != "type"} | {"strict": tool.get("strict", True)})
            for tool in functions
        ]
    if "effort" in (body.get("reasoning") or {}):
        chat["reasoning_effort"] = body["reasoning"]["effort"]
    return chat


def _add_item(messages: list[Json], item: Json) -> None:
    kind = item.get("type", "message")
    if kind == "function_call_output":
        output = item["output"]
        messages.append(_tool_result(item["call_id"], output if isinstance(output, str) else _parts(output)))
        return
    if kind == "message" and item["role"] != "assistant":
        messages.append({"role": item["role"], "content": _parts(item["content"])})
        return

    # The model's reasoning, text and calls of one turn make one message.
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": []})
    turn = messages[-1]
    if kind == "reasoning":
        turn["reasoning_content"] = item["content"][0]["text"]
    elif kind == "function_call":
        turn.setdefault("tool_calls", []).append(_tool_call(item["call_id"], item["name"], item["arguments"]))
    else:
        turn["content"] += _parts(item["content"])


def _parts(content: str | list[Json]) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [
        _image(part["image_url"]) if "image_url" in part else {"type": "text", "text": part["text"]} for part in content
    ]


def _image(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def _joined_text(content: str | list[Json]) -> str:
    return "".join(part["text"] for part in _parts(content))


def _tool(function: Json) -> Json:
    return {"type": "function", "function": function}


def _tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _tool_result(call_id: str, content: object) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": content}
