"""Chat requests, as clients send them."""

import json

from support.command import kvseq, report


def rows(first, last):
    return "".join(f"Shelf {i} holds {i * 7 % 90} jars of plum jam.\n" for i in range(first, last))


def tool(name, description="Counts the jars on a shelf."):
    shelf = {"type": "integer", "description": "The shelf's number"}
    parameters = {"type": "object", "properties": {"shelf": shelf}, "required": ["shelf"]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def tool_exchange(shelf, result, **fields):
    """Return the assistant's call of the tool `count`, and the tool's answer."""
    call_id = f"call{shelf:05}"  # Mistral's templates want nine characters.
    function = {"name": "count", "arguments": json.dumps({"shelf": shelf})}
    call = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": call_id, "type": "function", "function": function}],
    }
    return [call | fields, {"role": "tool", "tool_call_id": call_id, "content": result}]


def warm(model, request, *flags):
    return report("warm", "-m", model, "-t", 1, "-f", "-", *flags, stdin=json.dumps(request).encode())


def why(model, request, *flags):
    return report("cache", "why", "-m", model, "-f", "-", *flags, stdin=json.dumps(request).encode())


def why_in_words(model, request, *flags):
    return kvseq("cache", "why", "-m", model, "-f", "-", *flags, stdin=json.dumps(request).encode()).stdout
