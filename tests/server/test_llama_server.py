"""The patched llama-server restores prompts across restarts, over HTTP. Each `serving` is a restart."""

import subprocess

import openai
import pytest
import tiny_models
from llama_server import PROGRAM, serving, wait_until
from support.command import restored, run
from support.llama import load, prefilled
from support.marks import in_full
from support.server import LOSSLESS_SERVER, message, post
from support.store import stored_tokens

import pykvseq


@pytest.mark.parametrize("n_tokens", [300, *in_full(2048)])
def test_a_restart_forgets_nothing(model, text, n_tokens):
    messages = [message("system", text(100, 3000)), message("user", "What is a block?")]
    with serving(model) as server:
        assert server.complete(text(n_tokens))["prompt_n"] == n_tokens
        first = server.chat(messages, 12)
    n_held = first["cache_n"] + first["prompt_n"] + first["predicted_n"] - 1  # the last token was never evaluated

    with serving(model) as server:
        assert server.complete(text(n_tokens))["prompt_n"] == 1
        messages += [message("assistant", first["text"]), message("user", "And a name?")]
        assert server.chat(messages)["cache_n"] == n_held
        assert server.metric("kvseq_hits_total") == 2
        assert server.metric("kvseq_tokens_restored_total") == n_tokens - 1 + n_held
        assert server.metric("kvseq_store_bytes") > 1e6
        assert f"restored {n_tokens - 1} tokens, hits = 1, store size = " in server.log


@pytest.mark.parametrize(
    "flags", [["-np", 3, "-kvu"], *in_full(["-np", 3], ["-np", 1], ["-fa", "off"], ["-ctk", "q8_0"])], ids=str
)
@pytest.mark.usefixtures("either_tier")
def test_a_restore_appends_exactly_what_was_stored(model, text, flags):
    with serving(model, *flags, *LOSSLESS_SERVER) as server:
        server.complete(text(600), id_slot=0)
        expected = server.complete(text(600), 12, id_slot=0)["text"]
    with serving(model, *flags, *LOSSLESS_SERVER) as server:
        server.complete(text(300), id_slot=2)
        again = server.complete(text(600), 12, id_slot=2)
        assert again["prompt_n"] == 1
        assert again["text"] == expected
        assert server.metric("kvseq_tokens_restored_total") == 299 + 299


def test_it_shares_a_store_with_the_command_and_python(any_model, text, tmp_path):
    folder = tmp_path / "elsewhere"
    run(any_model, text(200), "-fa", "off", "--dir", folder, "--namespace", "team")
    with serving(any_model, "-np", 2, "--kvseq-dir", folder) as server:
        assert server.complete(text(300), cache_salt="team")["prompt_n"] == 100
    llm = load(any_model)
    with pykvseq.attach(llm, folder, namespace="team"):
        assert prefilled(llm, text(300)) == 1


@pytest.mark.parametrize("flags", [["-np", 1], []], ids=["one slot", "unified"])
def test_nothing_is_reused_across_salts(any_model, text, flags):
    def evaluated(server, salt):
        return server.complete(text(150), cache_salt=salt)["prompt_n"]

    with serving(any_model, *flags) as server:
        assert [evaluated(server, salt) for salt in ("a", "b", None)] == [150, 150, 150]
        wait_until(lambda: stored_tokens() == 3 * 150)
        assert [evaluated(server, salt) for salt in ("a", "b", None)] == [1, 1, 1]
        with pytest.raises(openai.BadRequestError, match="cache_salt"):
            server.complete("Hi", cache_salt=7)
    with serving(any_model, *flags) as server:
        assert evaluated(server, "c") == 150
        assert evaluated(server, "b") == 1


def test_a_salt_has_a_limit(tiny):
    with serving(tiny()) as server:
        server.complete("Hi", cache_salt="a" * 4096)
        with pytest.raises(openai.BadRequestError, match=r"cache_salt.*limit of 4096 bytes"):
            server.complete("Hi", cache_salt="a" * 10_000_000)


def test_without_the_flag_or_cache_prompt_nothing_is_kept(any_model, text, store):
    with serving(any_model, kvseq=False) as server:
        assert server.complete(text(50), cache_salt="a")["prompt_n"] == 50
        assert server.complete(text(50), cache_salt="b")["prompt_n"] == 1  # a salt means nothing without --kvseq
        assert "kvseq" not in server.http.get("/metrics").text
    assert not store.exists()

    run(any_model, text(50))
    with serving(any_model) as server:
        assert server.complete(text(90), cache_prompt=False)["prompt_n"] == 90
    assert stored_tokens() == 50


def test_each_request_has_its_own_loras(model, text, tmp_path):
    adapter = tiny_models.lora(tmp_path / "a.gguf")
    prompt = text(100)

    def evaluated_at_each_scale():
        with serving(model, "--lora", adapter) as server:
            return [server.complete(prompt, lora=[{"id": 0, "scale": scale}])["prompt_n"] for scale in (0.5, 1, 0)]

    run(model, prompt, "--lora-scaled", f"{adapter}:0.5")
    assert evaluated_at_each_scale() == [1, 100, 100]
    assert evaluated_at_each_scale() == [1, 1, 1]
    assert restored(model, prompt) == 99  # a scale of 0 is no adapter


def test_a_cancelled_request_is_saved_and_a_cancelled_restore_is_harmless(model, text, disk):
    flags = "-np", 1, "--cache-ram", 0, *LOSSLESS_SERVER
    with serving(model, *flags) as server:
        with server.stream(text(600), 3000) as stream:
            next(stream)
        wait_until(lambda: stored_tokens() >= 600)
        expected = server.complete(text(600), 8)["text"]

    with serving(model, *flags) as server:
        server.complete("Hi")
        # The server notices a hang-up only once a second, so the restore must be held for a cancel to land in it.
        with disk.hanging("read-far", ".rec"):
            server.stream(text(3000), 100).close()
            wait_until(lambda: "cancel task" in server.log)
            assert server.metric("kvseq_tokens_restored_total") == 0
        again = server.complete(text(600), 8)
        assert again["prompt_n"] == 1
        assert again["text"] == expected


def test_shifted_cells_are_never_stored(any_model, text):
    flags = "-np", 1, "-c", 256, "--context-shift", "--cache-reuse", 16, *LOSSLESS_SERVER
    with serving(any_model, *flags) as server:
        prompt = server.tokenize(text(240))
        request = {"prompt": prompt, "n_predict": 30, "n_keep": 20, "n_discard": 100}
        request |= {"temperature": 0, "ignore_eos": True, "return_tokens": True}
        shifted = post(server, "/completion", request)
        assert shifted["truncated"]

        held = prompt[:20] + prompt[120:] + shifted["tokens"][:-1]
        assert server.complete([*held, 5, 6])["prompt_n"] == 2
        assert server.complete(held[:10] + held[30:])["prompt_n"] < 10  # by --cache-reuse
    assert stored_tokens() == 255  # what the context held just before the shift


def test_a_full_context_makes_room_for_a_restore(any_model, text):
    run(any_model, text(700))
    with serving(any_model, "-c", 1024, "-np", 2, "-kvu", "--cache-ram", 0) as server:
        server.complete(text(600, 3000), id_slot=0)
        assert server.complete(text(700), id_slot=1)["prompt_n"] == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--kvseq", "--kvseq-level", "best"], "unknown level 'best'"),
        (["--kvseq", "--kvseq-max-size", "lots"], "not a size"),
        (["--spec-type", "kvseq-trie"], "need --kvseq"),
    ],
)
def test_bad_flags(small, flags, cause):
    command = [PROGRAM, "-m", small(), "--host", "127.0.0.1", "--port", "0", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert cause in done.stderr
