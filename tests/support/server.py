"""Requests to llama-server that go beyond fixtures/llama_server.py."""

LOSSLESS_SERVER = ("--kvseq-level", "lossless")

# A `small` model answers with random bytes, which the server refuses to send unless they are UTF-8.
ONLY_LETTERS = "root ::= [a-z]+"


def post(server, path, body):
    """Return the JSON of a request that must succeed."""
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def render(server, messages):
    """Return the prompt that the model's chat template makes of the messages."""
    return post(server, "/apply-template", {"messages": messages})["prompt"]


def message(role, content):
    return {"role": role, "content": content}
