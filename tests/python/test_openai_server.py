"""`python -m pykvseq.server` is llama-cpp-python's OpenAI server, with a cache that outlives it."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import tiny_models
from llama_server import Server, free_port, wait_until
from support.chats import rows, warm
from support.command import report, restored
from support.server import message
from support.store import stats, stored_tokens
from support.texts import letters

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # openai's /v1/completions

QUESTION = message("user", "Where is the jam?")
COUNTERS = "requests", "hits", "misses", "prompt_tokens", "tokens_from_memory", "tokens_restored", "tokens_evaluated"


@contextlib.contextmanager
def serving(model, *flags, n_ctx=1024, port=None):
    """Yield a Server. Then end it as a service manager would."""
    port = port or free_port()
    command = [sys.executable, "-m", "pykvseq.server", "--model", model, "--n_ctx", n_ctx, "--n_threads", 1]
    command += ["--n_threads_batch", 1, "--logits_all", "false", "--host", "127.0.0.1", "--port", port, *flags]
    environment = {name: value for name, value in os.environ.items() if name not in ("HOST", "PORT")}
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(list(map(str, command)), cwd=model.parent, env=environment, stdout=log, stderr=log) as process,
    ):
        server = Server(process, Path(log.name), port)
        try:
            wait_until(server.is_ready)
            yield server
        except Exception as error:
            error.add_note(server.log[-4000:])
            raise
        finally:
            server.http.close()
            process.terminate()


def usage_of(server, messages, stream=False, **fields):
    request = {"model": "any", "max_tokens": 2, "temperature": 0, "messages": messages, "extra_body": fields}
    if not stream:
        return server.client.chat.completions.create(**request).usage
    *_, last = server.client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert last.choices == []
    return last.usage


def cached(usage):
    return usage.prompt_tokens_details.cached_tokens


def evaluated_by_llama_cpp(server):
    """Return the tokens in batches of more than one, for each completion so far, by llama.cpp's own count."""
    return [int(count) for count in re.findall(r"prompt eval time = .*?/ *(\d+) tokens", server.log)]


def test_the_openai_server_remembers_across_a_restart(any_model, text):
    request = {"model": "any", "max_tokens": 8, "temperature": 0, "messages": [message("user", text(300))]}
    with serving(any_model, "--kvseq-level", "lossless") as server:
        first = server.client.chat.completions.create(**request)
        assert "prefix-match hit" not in server.log
    with serving(any_model, "--kvseq-level", "lossless") as server:
        chunks = list(server.client.chat.completions.create(**request, stream=True))
        assert f"{first.usage.prompt_tokens - 1} prefix-match hit, remaining 1 prompt tokens to eval" in server.log

    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) != ""
    assert stats()["hits"] == 1


def test_usage_metrics_stats_and_the_log_agree(tiny):
    first, second = ([message("system", rows(start, start + 25)), QUESTION] for start in (0, 100))
    with serving(tiny(), "--api_key", "none") as server:
        usages = [usage_of(server, first), usage_of(server, second, stream=True)]
        wait_until(lambda: stored_tokens() > usages[0].prompt_tokens)
        usages += [usage_of(server, first, stream=True), usage_of(server, first)]
        completion = server.client.completions.create(model="any", prompt=rows(0, 3), max_tokens=1)
        usages.append(completion.usage)

        assert server.http.get("/metrics").status_code == 401
        server.http.headers["Authorization"] = "Bearer none"
        metrics = {name: server.metric(f"kvseq_{name}_total") for name in COUNTERS}
        seconds_saved = server.metric("kvseq_prefill_seconds_saved_total")
        assert server.metric("kvseq_store_bytes") > 0
        log = server.log

    n_first = usages[0].prompt_tokens
    assert [cached(usage) for usage in usages[::2]] == [0, n_first - 1, 0]
    assert (usages[2].prompt_tokens, usages[2].completion_tokens) == (n_first, usages[0].completion_tokens)
    assert metrics == {name: stats()[name] for name in COUNTERS}
    assert seconds_saved == pytest.approx(stats()["prefill_seconds_saved"])
    assert (metrics["requests"], metrics["hits"]) == (5, 1)
    assert metrics["prompt_tokens"] == sum(usage.prompt_tokens for usage in usages)
    assert metrics["tokens_from_memory"] + metrics["tokens_restored"] == sum(map(cached, usages))

    records = report("cache", "log")["requests"]
    assert [record["tokens_from_memory"] + record["tokens_restored"] for record in records] == list(map(cached, usages))
    assert all(record["summary"] in log for record in records)


def test_salts_keep_requests_apart_in_memory_and_on_disk(tiny):
    chat = [message("system", rows(0, 25)), QUESTION]
    n_reusable = report("warm", "-m", tiny(), "-t", 1, "-sys", rows(0, 25), "--namespace", "ann")["prompt_tokens"]
    # --cache is llama-cpp-python's own, in memory. A stream is not cut short for a request that waits.
    with serving(tiny(), "--cache", "true", "--interrupt_requests", "false") as server:
        assert cached(usage_of(server, chat)) == 0
        assert cached(usage_of(server, chat, cache_salt="bob", stream=True)) == 0
        assert cached(usage_of(server, chat, cache_salt="ann")) == n_reusable
        assert min(evaluated_by_llama_cpp(server)[:2]) > n_reusable

        def ask(salt):
            return cached(usage_of(server, chat, stream=len(salt) > 2, cache_salt=salt))

        new_salts = ["cy", "dora", "ed", "é" * 2048]
        with ThreadPoolExecutor(len(new_salts)) as pool:
            assert list(pool.map(ask, new_salts)) == [0, 0, 0, 0]
        assert ask("fay") == 0
        assert ask("fay") > n_reusable
        assert cached(usage_of(server, chat, cache_salt=None)) > n_reusable

        for field, value, cause in [
            ("cache_salt", "é" * 2049, "is longer than the limit of 4096 bytes"),
            ("cache_salt", "a\0b", "must not contain a zero byte"),
            ("cache_salt", 7, "must be a string"),
            ("reuse_edits", "yes", "must be true or false"),
        ]:
            with pytest.raises(openai.BadRequestError, match=f"{field}.*: {cause}"):
                usage_of(server, chat, stream=True, **{field: value})


def test_each_request_chooses_whether_to_reuse_edits(tiny):
    def chat(build):
        return [message("system", f"Build {build}\n{rows(0, 40)}"), QUESTION]

    warm(tiny(), {"messages": chat("3fa9c1")})
    with serving(tiny(), "--kvseq-reuse-edits") as server:
        usage = usage_of(server, chat("b07e22"))
        assert cached(usage) > 0.8 * usage.prompt_tokens
        assert cached(usage_of(server, chat("b07e22"), reuse_edits=False)) < 0.1 * usage.prompt_tokens


def test_requests_that_arrive_together_prefill_once(tiny):
    chats = [[message("system", rows(0, 60)), message("user", f"What is on shelf {shelf}?")] for shelf in range(3)]
    with serving(tiny()) as server, ThreadPoolExecutor(3) as pool:
        usages = list(pool.map(lambda chat: usage_of(server, chat), chats))
        assert sum(evaluated_by_llama_cpp(server)) <= 1.2 * usages[0].prompt_tokens
    assert sum(usage.prompt_tokens - cached(usage) for usage in usages) <= 1.2 * usages[0].prompt_tokens


def test_a_kill_during_a_request_keeps_its_prefill(tmp_path):
    # This model's reply never ends, so only a save during the request can store anything.
    model = tiny_models.tiny(tmp_path / "model.gguf", "llama", reply="Indeed.")
    request = {"model": "any", "prompt": letters(6000), "temperature": 0}
    with (
        serving(model, n_ctx=100_000) as server,
        server.client.completions.create(**request, max_tokens=90_000, stream=True),
    ):
        wait_until(lambda: stored_tokens() >= 3000)
        server.process.kill()
        assert server.process.wait() == -signal.SIGKILL
    assert restored(model, letters(6000), "-t", 1, "-c", 100_000) >= 3000


def test_a_streamed_answer_matches_when_it_comes_back_as_text(tiny):
    answer = "Preserves need a cool dark cellar. " * 4
    with serving(tiny()) as server:
        pieces = server.http.post("/extras/tokenize", json={"input": answer}).json()["tokens"]
        letter_tokens = [
            server.http.post("/extras/tokenize", json={"input": letter}).json()["tokens"] for letter in answer
        ]
        grammar = "root ::= " + " ".join(f"<[{tokens[-1]}]>" for tokens in letter_tokens)
        request = {"model": "any", "messages": [QUESTION], "max_tokens": 200, "extra_body": {"grammar": grammar}}
        chunks = server.client.chat.completions.create(**request, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == answer
        usage = usage_of(server, [QUESTION, message("assistant", answer), message("user", "Why?")], stream=True)
    assert cached(usage) > len(answer) > 2 * len(pieces)
    assert usage.prompt_tokens - cached(usage) < 20


@pytest.mark.full
def test_metrics_outlast_a_change_of_model(tiny, tmp_path):
    models = [
        {"model": str(tiny(name)), "model_alias": name, "n_ctx": 512, "n_threads": 1} for name in ("llama", "lfm2")
    ]
    config = tmp_path / "config.json"
    port = free_port()
    config.write_text(json.dumps({"host": "127.0.0.1", "port": port, "models": models}))
    with serving(tiny(), "--config_file", config, port=port) as server:
        for name in ("llama", "lfm2", "llama"):
            server.client.chat.completions.create(model=name, messages=[QUESTION], max_tokens=1)
        assert server.metric("kvseq_requests_total") == 3
    assert len(stats()["models"]) == 2
