"""Clients change nothing: each route answers through `kvseq serve` as it does without it."""

import http.client
import json
import ssl
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import tiny_models
from llama_server import KVSEQ, free_port, proxying, serving, wait_until
from support.processes import call
from support.server import ONLY_LETTERS, message, post
from support.stock import ROUNDING, ask, child_of, gap, require_flag
from support.store import stored_tokens

TOOL = {"name": "weigh", "description": "Weighs a jar.", "parameters": {"type": "object", "properties": {}}}
TOOL_TEMPLATE = (
    "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture
def tool_flags(tmp_path):
    (tmp_path / "tools.jinja").write_text(TOOL_TEMPLATE)
    return "--jinja", "--chat-template-file", tmp_path / "tools.jinja"


def test_routes_answer_as_the_bare_server_does(program, tiny, text):
    completion = {"prompt": text(30), "n_predict": 2, "temperature": 0, "response_fields": ["content"]}
    requests = [
        ("GET", "/", None),
        ("GET", "/health", None),
        ("GET", "/no such/route?a=%20b", None),
        ("OPTIONS", "/v1/chat/completions", None),
        ("POST", "/tokenize", json.dumps({"content": "Grüße"})),
        ("POST", "/completion", json.dumps(completion)),
        ("POST", "/completion", "\ufeff" + json.dumps(completion | {"prompt": "Grüße"}, ensure_ascii=False)),
        ("POST", "/completion", json.dumps(completion | {"prompt": [text(20), text(25, 500)]})),
        ("POST", "/completion", json.dumps(completion | {"prompt": [[5, 6, 7]]})),
        ("POST", "/completion", json.dumps(completion | {"prompt": [5, " jam", 7]})),
        ("POST", "/completion", json.dumps(completion | {"prompt": [2**31 - 1]})),
        ("POST", "/completion", json.dumps(completion | {"prompt": text(5000)})),
        ("POST", "/completion", json.dumps({"prompt": 7})),
        ("POST", "/completion", "{"),
        ("POST", "/completion", ""),
        ("POST", "/v1/chat/completions", json.dumps({"messages": [7]})),
        ("POST", "/v1/chat/completions", json.dumps({"messages": [{"role": "user", "content": [7]}]})),
        ("POST", "/v1/embeddings", json.dumps({"input": "Hi"})),
    ]

    def answers(server):
        headers = {"Origin": "http://example.test", "Content-Type": "application/json"}
        replies = [server.http.request(method, path, content=body, headers=headers) for method, path, body in requests]
        names = "content-type", "access-control-allow-origin"
        return [(reply.status_code, *map(reply.headers.get, names), reply.content) for reply in replies]

    with serving(tiny(), program=program, kvseq=False) as server:
        expected = answers(server)
    with proxying(program, tiny()) as server:
        assert answers(server) == expected
        assert "Traceback" not in server.log


def test_a_stream_arrives_as_it_is_made_and_a_hang_up_stops_it_and_loses_nothing(program, tiny, text):
    with proxying(program, tiny(), "-np", 1, "-c", 16384) as server:
        with server.stream(text(200), n=16000, logit_bias=[[" jam", 100]]) as stream:
            assert next(stream).choices[0].text == " jam"
        wait_until(lambda: server.metric("requests_processing") == 0)
        assert server.complete(text(100, 3000))["prompt_n"] == 100
    assert 300 <= stored_tokens() < 16000


def test_a_chat_with_tool_calls(program, tiny, text, tool_flags):
    called = {"id": "1", "type": "function", "function": {"name": "weigh", "arguments": '{"jar": "ü"}'}}
    messages = [message("user", text(100)), {"role": "assistant", "tool_calls": [called]}]
    messages.append({"role": "tool", "tool_call_id": "1", "content": "450 g"})

    def reply(server):
        tools = [{"type": "function", "function": TOOL}]
        return server.chat(messages, tools=tools, logit_bias=[[" jam", 100]])

    with proxying(program, tiny(), *tool_flags) as server:
        assert reply(server)["prompt_n"] > 150
    with proxying(program, tiny(), *tool_flags) as server:
        assert reply(server)["prompt_n"] == 1


def responses_body(text):
    items = [
        {"role": "user", "content": text(100)},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "I will weigh it."}]},
        {"type": "function_call", "call_id": "1", "name": "weigh", "arguments": '{"jar": "ü"}'},
        {"type": "function_call_output", "call_id": "1", "output": "450 g"},
    ]
    tools = [{"type": "function"} | TOOL]
    return {"instructions": text(50, 2000), "input": items, "tools": tools, "max_output_tokens": 1}


def messages_body(text):
    use = {"type": "tool_use", "id": "1", "name": "weigh", "input": {"jar": "ü"}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "450 g"}]}
    return {
        "system": [{"type": "text", "text": text(50, 2000)}],
        "messages": [
            message("user", text(100)),
            message("assistant", [{"type": "text", "text": "I will weigh it."}, use]),
            message("user", [result]),
        ],
        "tools": [{"name": "weigh", "description": TOOL["description"], "input_schema": TOOL["parameters"]}],
        "max_tokens": 1,
        "temperature": 0,
    }


def evaluated(server, path, body):
    before = server.metric("prompt_tokens_total")
    reply = server.http.post(path, json=body)
    if reply.status_code == 404:
        pytest.skip(f"this build has no {path}")
    assert reply.status_code == 200, reply.text
    return server.metric("prompt_tokens_total") - before


@pytest.mark.parametrize(("path", "make_body"), [("/v1/responses", responses_body), ("/v1/messages", messages_body)])
def test_responses_and_messages_are_cached_and_kept_apart(program, tiny, text, tool_flags, path, make_body):
    body = make_body(text) | {"temperature": 0}
    with proxying(program, tiny(), *tool_flags) as server:
        n_tokens = evaluated(server, path, body | {"cache_salt": "a"})
        assert n_tokens > 200
        assert evaluated(server, path, body | {"cache_salt": "a"}) == 1
        assert evaluated(server, path, body | {"cache_salt": "b"}) == n_tokens
    with proxying(program, tiny(), *tool_flags) as server:
        assert evaluated(server, path, body) == n_tokens
        assert [evaluated(server, path, body | {"cache_salt": salt}) for salt in "ab"] == [1, 1]


@pytest.mark.parametrize("flags", [["-np", 1], []], ids=["one slot", "unified"])
def test_nothing_is_reused_across_salts(program, tiny, text, flags):
    def n_evaluated(server, salt, **fields):
        return server.complete(text(150), cache_salt=salt, **fields)["prompt_n"]

    with proxying(program, tiny(), *flags) as server:
        assert [n_evaluated(server, salt) for salt in ("a", "b", None)] == [150, 150, 150]
        assert [n_evaluated(server, salt) for salt in ("a", "b", None)] == [1, 1, 1]
        assert n_evaluated(server, "c", id_slot=0) == 150

        # The server itself chooses the slots for several prompts, and would choose those that hold them.
        several = post(server, "/completion", {"prompt": [text(150), text(20, 900)], "n_predict": 1, "cache_salt": "d"})
        assert [result["timings"]["prompt_n"] for result in several] == [150, 20]
    with proxying(program, tiny(), *flags) as server:
        assert [n_evaluated(server, salt) for salt in ("e", "b")] == [150, 1]


def test_a_salt_that_is_not_valid_is_refused(usual, tiny):
    with proxying(usual, tiny()) as server:
        server.complete("Hi", cache_salt="a" * 4096)
        for salt, cause in [(7, "must be a string"), ("a\0", "zero byte"), ("é" * 2049, "limit of 4096 bytes")]:
            with pytest.raises(openai.BadRequestError, match=cause):
                server.complete("Hi", cache_salt=salt)


def test_without_cache_prompt_nothing_is_restored_or_saved(program, tiny, text):
    with proxying(program, tiny(), "-np", 1) as server:
        server.complete(text(100))
        assert server.complete(text(150), cache_prompt=False)["prompt_n"] == 150
        assert server.metric("kvseq_hits_total") == 0
    assert stored_tokens() == 100


def test_a_slot_is_saved_before_it_is_reused_and_when_the_server_is_idle(program, tiny, text):
    prompts = [text(100, start) for start in (0, 1000, 2000)]
    with proxying(program, tiny(), "-np", 1) as server:
        assert [server.complete(prompt)["prompt_n"] for prompt in prompts * 2] == [100] * 3 + [1] * 3
        wait_until(lambda: stored_tokens() == 300)
        wait_until(lambda: not any((child_of(server)[1] / "slots").iterdir()))
        server.process.kill()


def test_idle_slots_make_room_in_a_unified_cache_and_are_not_lost(program, tiny, text):
    prompts = [text(400, start) for start in (0, 1000, 2000)]
    with proxying(program, tiny(), "-c", 1024, "-np", 4, "-kvu") as server:
        assert [server.complete(prompt)["prompt_n"] for prompt in prompts * 2] == [400] * 3 + [1] * 3


def n_slots_in_use(server, n_slots):
    """This saves each slot to a file, since no route of every build says how many tokens an idle slot holds."""
    replies = [post(server, f"/slots/{slot}?action=save", {"filename": "slot"}) for slot in range(n_slots)]
    return sum(reply["n_saved"] > 0 for reply in replies)


@pytest.mark.parametrize("flags", [[], ["--no-cache-idle-slots"], ["--cache-ram", 0], ["--no-kv-unified"]], ids=str)
def test_idle_slots_leave_a_unified_cache_as_on_the_bare_server_and_come_back_exactly(
    program, tiny, text, tmp_path, flags
):
    """Their cells would slow the attention of every other slot."""
    require_flag(program, "--cache-idle-slots")
    flags = ["-np", 3, "-kvu", "--slot-save-path", f"{tmp_path}/", *flags]
    prompts = [text(100, start) for start in (0, 1000, 2000)]
    with serving(tiny(), *flags, program=program, kvseq=False) as server:
        expected = [ask(server, prompt) for prompt in prompts * 2]
        n_in_use = n_slots_in_use(server, 3)
    with proxying(program, tiny(), *flags, "--level", "compact") as server:
        for prompt in prompts:
            ask(server, prompt)
        assert n_slots_in_use(server, 3) == n_in_use
        wait_until(lambda: stored_tokens() == 300)
        for prompt, bare in zip(prompts, expected[3:], strict=True):
            found = ask(server, prompt)
            assert found["prompt_n"] == 1
            assert gap(bare, found) <= ROUNDING

        for start in range(3000, 9000, 1000):
            ask(server, text(100, start))
        wait_until(lambda: len(list((child_of(server)[1] / "slots").iterdir())) <= 3)


def test_an_idle_slot_stays_if_it_could_not_be_brought_back(program, tiny, text, tmp_path):
    adapter = tiny_models.tiny_lora(tmp_path / "lora.gguf")
    with proxying(program, tiny(), "-np", 2, "-kvu", "--lora", adapter) as server:
        own_scale = {"lora": [{"id": 0, "scale": 0.5}]}
        server.complete(text(100), **own_scale)
        server.complete(text(100, 1000))
        assert server.complete(text(100), **own_scale)["prompt_n"] == 1


def test_more_clients_than_slots_all_get_their_turn(usual, tiny, text):
    prompts = [text(100, 1000 * client) for client in range(6)]
    with proxying(usual, tiny(), "-np", 2) as server, ThreadPoolExecutor(len(prompts)) as pool:
        assert [reply["prompt_n"] for reply in pool.map(server.complete, prompts)] == [100] * 6
        assert [reply["prompt_n"] for reply in pool.map(server.complete, prompts)] == [1] * 6


def test_the_slot_file_routes_are_off_unless_the_user_turns_them_on(usual, tiny):
    with proxying(usual, tiny(), "--no-slots") as server:
        server.complete("Hi", cache_salt="a")
        connection = http.client.HTTPConnection("127.0.0.1", server.port)
        for path in (
            "/slots/0",
            "/%73lots/0",
            "/%u0073lots/0",
            "/%2573lots/0",
            "//slots/0",
            "/x/../slots/0",
            "/slots/0/",
        ):
            connection.request("POST", f"{path}?action=save", json.dumps({"filename": "stolen"}))
            reply = connection.getresponse()
            assert reply.status in (404, 501), (path, reply.read())
            reply.read()
        assert not (child_of(server)[1] / "slots" / "stolen").exists()
        assert server.http.get("/slots").status_code == 501


def test_a_clients_own_slot_files_work_but_never_hold_a_salts_state(program, tiny, text, tmp_path):
    def action(server, name, filename):
        return server.http.post(f"/slots/0?action={name}", json={"filename": filename})

    with proxying(program, tiny(), "-np", 1, "--slot-save-path", tmp_path, "--dir", tmp_path / "first") as server:
        server.complete(text(100), id_slot=0)
        assert action(server, "save", "mine").json()["filename"] == "mine"
        server.complete(text(100, 1000), cache_salt="a", id_slot=0)
        assert action(server, "save", "theirs").status_code == 403
        assert not (tmp_path / "theirs").exists()
        for filename in ("../mine", "", 7, "missing"):
            assert action(server, "restore", filename).status_code == 400

    with proxying(program, tiny(), "-np", 1, "--slot-save-path", tmp_path) as server:
        assert action(server, "restore", "mine").json()["n_restored"] == 100
        assert server.complete(text(110), id_slot=0)["prompt_n"] == 10
        assert action(server, "erase", None).json()["n_erased"] == 110
    assert stored_tokens() == 0  # Nothing tells how a client's file was computed.


def test_a_body_past_the_limit_gets_413(usual, tiny):
    limit = 100 * 2**20
    with proxying(usual, tiny()) as server:
        connection = http.client.HTTPConnection("127.0.0.1", server.port)
        connection.request("POST", "/completion", headers={"Content-Length": str(limit + 1)})  # and no body
        reply = connection.getresponse()
        assert reply.status == 413
        assert "limit of 100 MiB" in json.load(reply)["error"]["message"]

        unannounced = (bytes(2**20) for _ in range(101))
        assert server.http.post("/tokenize", content=unannounced).status_code == 413
        assert server.complete("Hi")["prompt_n"] == 1


def test_an_api_prefix(usual, tiny, text):
    body = {"prompt": text(100), "n_predict": 1, "grammar": ONLY_LETTERS}
    for expected in (100, 1):
        with proxying(usual, tiny(), "--api-prefix", "/llm") as server:
            assert post(server, "/llm/completion", body)["timings"]["prompt_n"] == expected
            assert server.http.post("/completion", json=body).status_code == 404


def test_it_serves_https(usual, tiny, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = (
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
        "-subj",
        "/CN=test",
    )
    call(*request, "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate)
    port = free_port()
    command = [KVSEQ, "serve", "--llama-server", usual, "-m", tiny(), "--port", str(port)]
    command += ["--ssl-key-file", key, "--ssl-cert-file", certificate]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        try:
            next(line for line in process.stderr if line.startswith(b"kvseq: listening on https://"))
            trusting = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=certificate))
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), trusting)
            assert json.load(opener.open(f"https://127.0.0.1:{port}/health")) == {"status": "ok"}
        finally:
            process.terminate()
            process.communicate()


def test_a_page_that_points_its_name_at_loopback_is_refused_as_by_the_bare_server(program, tiny):
    require_flag(program, "--cors-origins")
    with proxying(program, tiny(), "--cors-origins", "http://app.test:81") as server:
        statuses = [
            server.http.get("/props", headers={"Host": host}).status_code
            for host in ("localhost", "app.test:81", "other.test")
        ]
    assert statuses == [200, 200, 403]
