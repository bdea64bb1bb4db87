"""`kvseq warm` and `kvseq cache` take a chat request, and render it as llama-server does."""

import json

import pytest
from llama_server import serving
from support.chats import rows, tool, tool_exchange, warm, why
from support.command import USAGE_ERROR, kvseq, refusal, report, run
from support.marks import in_full
from support.server import ONLY_LETTERS, message, post
from support.templates import every_template, shipped_file

QWEN_3 = "Qwen-Qwen3-0.6B"
ALWAYS_TRIED = {QWEN_3, "openai-gpt-oss-120b", "meta-llama-Llama-3.1-8B-Instruct"}

SYSTEM = message("system", "Keep the pantry in order.")
QUESTION = message("user", "How much jam is on shelf 3, Zoë?")
PARTS = [{"type": "text", "text": "First."}, {"type": "text", "text": " Second. "}]
TOOLS = [tool("count"), tool("restock", "Orders more jam.")]
ANSWER = message("assistant", "Plenty.") | {"reasoning_content": "I looked."}

REQUESTS = {
    "tools": {"messages": [SYSTEM, QUESTION, *tool_exchange(3, "21", reasoning_content="Count.")], "tools": TOOLS},
    "parts and reasoning": {"messages": [message("developer", "Be brief."), QUESTION, ANSWER, message("user", PARTS)]},
    "continued": {"messages": [QUESTION, message("assistant", "There are")]},
    "variables": {
        "messages": [QUESTION, ANSWER, QUESTION],
        "chat_template_kwargs": {"enable_thinking": False, "preserve_reasoning": False, "date_string": "3 May"},
        "reasoning_effort": "low",
    },
    "schema": {
        "messages": [SYSTEM, QUESTION],
        "response_format": {"type": "json_schema", "json_schema": {"schema": TOOLS[0]["function"]["parameters"]}},
        "reasoning_effort": "none",
    },
}


def compare_with_server(model, flags, requests):
    """Check that each request is the server's prompt, token for token. Return the names of those that it accepts."""
    accepted = {}
    with serving(model, "-t", 1, "-c", 16384, "-np", 1, "--kvseq-level", "replay", *flags) as server:
        for name, request in requests.items():
            response = server.http.post("/apply-template", json=request)
            if response.status_code == 200:
                body = {"prompt": response.json()["prompt"], "n_predict": 1, "grammar": ONLY_LETTERS}
                accepted[name] = post(server, "/completion", body)["tokens_evaluated"]
    for name, n_tokens in accepted.items():
        found = why(model, requests[name], "--level", "replay", *flags)
        assert (name, found["reason"], found["prompt_tokens"]) == (name, "hit", n_tokens), found
    return set(accepted)


@pytest.mark.parametrize("name", every_template(ALWAYS_TRIED))
def test_a_request_has_the_servers_tokens(small, name):
    flags = "--chat-template-file", shipped_file(name)
    accepted = compare_with_server(small(), flags, REQUESTS)
    assert accepted == set(REQUESTS) if name in ALWAYS_TRIED else accepted


@pytest.mark.parametrize(
    "flags",
    [
        ("--no-jinja", "--chat-template", "llama3"),
        ("--jinja", "--no-prefill-assistant", "-rea", "off"),
        *in_full(("--chat-template-kwargs", '{"enable_thinking": false}')),
    ],
    ids=str,
)
def test_the_servers_template_flags_mean_the_same(small, flags):
    if "--chat-template" not in flags:
        flags += ("--chat-template-file", shipped_file(QWEN_3))
    requests = {name: REQUESTS[name] for name in ("parts and reasoning", "continued")}
    assert compare_with_server(small(), flags, requests) == set(requests)


@pytest.mark.parametrize("family", ["llama", "lfm2", *in_full("gemma3", "mamba")])
def test_a_chat_hits_what_was_warmed(tiny, family):
    model = tiny(family)
    flags = "--chat-template-file", shipped_file(QWEN_3)
    system, with_tools, whole = (message("system", rows(first, first + 25)) for first in (0, 100, 200))
    salted = {"messages": [whole, QUESTION, *tool_exchange(3, "21")], "tools": TOOLS, "cache_salt": "ann"}
    n_system = report("warm", "-m", model, "-t", 1, "-sys", system["content"], *flags)["prompt_tokens"]
    n_with_tools = warm(model, {"messages": [with_tools], "tools": TOOLS}, *flags)["prompt_tokens"]
    n_whole = warm(model, salted, *flags)["prompt_tokens"]
    assert 361 < n_system < n_with_tools - 100

    with serving(model, "-t", 1, *flags) as server:
        assert server.chat([system, QUESTION])["cache_n"] >= n_system - 1
        assert server.chat([with_tools, QUESTION], tools=TOOLS)["cache_n"] >= n_with_tools - 1
        assert server.chat(salted["messages"], tools=TOOLS, cache_salt="bob")["cache_n"] == 0
        timings = server.chat(salted["messages"], tools=TOOLS, cache_salt="ann")
        assert (timings["cache_n"], timings["prompt_n"]) == (n_whole - 1, 1)


def test_a_warmed_system_prompt_serves_the_chat_command(tiny, tmp_path):
    path = tmp_path / "system.txt"
    path.write_bytes(rows(0, 25).replace("\n", "\r\n").encode("utf-16"))
    n_warmed = report("warm", "-m", tiny(), "-t", 1, "-sysf", path)["prompt_tokens"]
    done = kvseq("chat", "-m", tiny(), "-t", 1, "-n", 1, "-sys", rows(0, 25), stdin=b"Hello\n")
    assert f"{n_warmed} of " in done.stderr


def test_a_request_is_the_same_however_it_was_saved_and_names_an_entry(small, tmp_path):
    request = {"messages": [SYSTEM, QUESTION]}
    n_tokens = warm(small(), request)["prompt_tokens"]
    path = tmp_path / "request.json"
    text = json.dumps(request, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    for saved in (text.encode("utf-8-sig"), text.encode("utf-16"), json.dumps(request["messages"]).encode()):
        path.write_bytes(saved)
        done = kvseq("cache", "why", "-m", small(), "-f", path)
        assert done.stdout.startswith(f"{n_tokens} of {n_tokens} tokens are stored")
        assert done.stderr == ""
    assert report("cache", "pin", "-m", small(), "-f", path)["pinned"]
    assert report("cache", "remove", "-m", small(), "-f", path)["removed"] > 0
    assert why(small(), request)["stored_tokens"] == 0


@pytest.mark.parametrize(
    ("flag", "text", "note"),
    [
        ("-bf", json.dumps({"messages": [QUESTION]}), ""),
        ("-f", json.dumps({"messages": ["Hello"], "role": "guest"}), ""),
        ("-f", json.dumps({"prompt": "Hello"}), ""),
        ("-f", '{"messages": [{"role": "user", "content": "Hi"},]}', "is not valid JSON"),
        ("-f", '{"role": ' + "[" * 100, "nested too deeply"),
    ],
)
def test_other_json_stays_a_text(small, flag, text, note):
    done = kvseq("warm", "-m", small(), "-t", 1, flag, "-", stdin=text.encode())
    assert note in done.stderr if note else "taken as text" not in done.stderr
    assert run(small(), text, "-t", 1)["evaluated_tokens"] == 1


def test_a_json_file_that_does_not_parse_is_pointed_out(small, tmp_path):
    path = tmp_path / "request.json"
    path.write_text("// From the client's log\n" + json.dumps({"messages": [QUESTION]}))
    assert "is taken as text, since it is not valid JSON" in kvseq("cache", "why", "-m", small(), "-f", path).stderr


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [SYSTEM, message("user", [IMAGE])]}, "message 1 has a part of type 'image_url'"),
        ({"messages": [QUESTION, {"content": "Hi"}]}, "Missing 'role'"),
        ({"messages": [QUESTION, 7]}, "to be an object"),
        ({"messages": [QUESTION, tool_exchange(3, "21")[0]]}, "their results must follow"),
        ({"messages": [message("user", "x" * 2**23)]}, "up to 8 MiB"),
        ({"messages": [QUESTION] * 4097}, "4096 messages"),
        ({"tools": [{"type": "web"}]}, "Unsupported tool type"),
        ({"system": "Be brief."}, "Anthropic"),
        ({"cache_salt": 7}, "cache_salt must be a string"),
        ({"cache_salt": "a\0b"}, "no zero byte"),
        ({"cache_salt": "é" * 2049}, "up to 4096 bytes"),
        ({"chat_template_kwargs": {"enable_thinking": "false"}}, "without quotes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(small, fields, cause):
    request = json.dumps({"messages": [QUESTION]} | fields).encode()
    assert cause in refusal("warm", "-m", small(), "-f", "-", stdin=request)


def test_flags_that_cannot_serve_a_request(small, tmp_path):
    def refused(*flags, **options):
        request = json.dumps({"messages": [QUESTION], "cache_salt": "ann"}).encode()
        return refusal("cache", "why", "-m", small(), "-f", "-", *flags, stdin=request, **options)

    assert "differs from the request's cache_salt" in refused("--namespace", "bob", status=USAGE_ERROR)
    assert "not both" in refused("-sys", "Be brief.", status=USAGE_ERROR)
    assert "cannot use the chat template" in refused("--chat-template", "{% if")
    assert "absent.jinja: No such file" in refused("--chat-template-file", tmp_path / "absent.jinja")
