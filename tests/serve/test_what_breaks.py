"""Each of llama-server's features that breaks a slot file still ends in the right answer behind `kvseq serve`."""

import asyncio
import base64
import shutil
import sys
from pathlib import Path

import aiohttp
import pytest
import tiny_models
from llama_server import KVSEQ, proxying, running, serving, wait_until
from support.command import LOSSLESS
from support.marks import in_full
from support.server import ONLY_LETTERS, message, post
from support.stock import ROUNDING, ask, gap, help_of, prefill, require_flag, said
from support.store import stored_tokens


def count_said(server, words):
    return sum(words in line for line in said(server))


def test_a_projector(program, tiny, text, tmp_path):
    """Older builds save no slot, and are passed through. With newer ones, text is cached. See test_media.py."""
    flags = "--mmproj", tiny_models.projector(tmp_path / "projector.gguf"), "-fa", "off", *LOSSLESS
    pixmap = base64.b64encode(b"P6 32 32 255\n" + bytes(32 * 32 * 3)).decode()
    image = {"type": "image_url", "image_url": {"url": f"data:image/x-portable-pixmap;base64,{pixmap}"}}
    with_image = [message("user", [{"type": "text", "text": text(60)}, image])]
    with proxying(program, tiny(), *flags) as server:
        expected = ask(server, text(100))
        first = server.chat(with_image, 4, grammar=ONLY_LETTERS)
    with proxying(program, tiny(), *flags) as server:
        found = ask(server, text(100))
        second = server.chat(with_image, 4, grammar=ONLY_LETTERS)
        is_passed_through = count_said(server, "while a projector is loaded") == 1
    assert found["prompt_n"] == (100 if is_passed_through else 1)
    assert gap(expected, found) <= ROUNDING
    assert second["text"] == first["text"]
    assert second["prompt_n"] == first["prompt_n"] or not is_passed_through


def test_a_draft_model(program, tiny, text):
    """The second restore goes into a slot whose draft holds another prompt, which aborts 9222 without an erase."""
    flags = ["-md", tiny(), "-np", 1, *LOSSLESS]
    if "draft-simple" in help_of(program):
        flags += ["--spec-type", "draft-simple"]
    prompts = text(200), text(300, 2000)
    fields = {"speculative.p_min": 0, "grammar": ONLY_LETTERS}
    with proxying(program, tiny(), *flags) as server:
        expected = [server.complete(prompt, 12, **fields) for prompt in prompts]
    with proxying(program, tiny(), *flags) as server:
        found = [server.complete(prompt, 12, **fields) for prompt in prompts]
    assert [reply["prompt_n"] for reply in found] == [1, 1]
    assert [reply["text"] for reply in found] == [reply["text"] for reply in expected]


@pytest.mark.parametrize("given_as", ["flag", *in_full("file", "variable")])
def test_an_api_key(program, tiny, text, tmp_path, monkeypatch, given_as):
    (tmp_path / "keys").write_text("other\nsecret\n")
    flags = {"flag": ["--api-key", "secret"], "file": ["--api-key-file", tmp_path / "keys"], "variable": []}[given_as]
    if given_as == "variable":
        monkeypatch.setenv("LLAMA_API_KEY", "secret")
    flags += ["--slot-save-path", tmp_path, "-np", 1]
    body = {"prompt": text(100), "n_predict": 1, "grammar": ONLY_LETTERS}
    with_key = {"Authorization": "Bearer secret"}
    with proxying(program, tiny(), *flags) as server:
        assert server.http.post("/completion", json=body, headers=with_key).status_code == 200

    with proxying(program, tiny(), *flags) as server:
        posts = ["/completion", "/v1/chat/completions", "/tokenize", "/apply-template", "/infill", "/lora-adapters"]
        posts += ["/slots/0?action=save", "/slots/0?action=erase", "/no/such/route"]
        for headers in ({}, {"Authorization": "Bearer wrong"}):
            statuses = {
                server.http.post(path, json=body | {"filename": "x"}, headers=headers).status_code for path in posts
            }
            statuses |= {
                server.http.get(path, headers=headers).status_code for path in ("/slots", "/metrics", "/props")
            }
            assert statuses == {401}
        assert count_said(server, "restored") == 0
        assert not (tmp_path / "x").exists()
        reply = server.http.post("/completion", json=body, headers=with_key)
        assert reply.json()["timings"]["prompt_n"] == 1


def test_a_key_in_anthropics_header_counts_as_on_the_bare_server(program, tiny, text):
    def status(server):
        body = {"prompt": text(100), "n_predict": 1, "grammar": ONLY_LETTERS}
        return server.http.post("/completion", json=body, headers={"X-Api-Key": "secret"}).status_code

    with serving(tiny(), "--api-key", "secret", program=program, kvseq=False) as server:
        expected = status(server)
    with proxying(program, tiny(), "--api-key", "secret") as server:
        assert status(server) == expected


def test_a_router(program, tiny, text, tmp_path):
    require_flag(program, "--models-dir")
    (tmp_path / "models").mkdir()
    shutil.copy(tiny(), tmp_path / "models" / "one.gguf")
    (expected,) = prefill(program, tiny(), [text(100)])
    with running([KVSEQ, "serve", "--llama-server", program], ["--models-dir", tmp_path / "models"]) as server:
        assert gap(expected, ask(server, text(100), model="one")) <= ROUNDING
        assert count_said(server, "this is a router") == 1


def test_sleep(program, tiny, text, tmp_path):
    require_flag(program, "--sleep-idle-seconds")
    model = Path(shutil.copy(tiny(), tmp_path))

    def sleep(server):
        wait_until(lambda: server.http.get("/props").json()["is_sleeping"])

    with proxying(program, model, "--sleep-idle-seconds", 1, *LOSSLESS) as server:
        expected = ask(server, text(200))
        sleep(server)
        found = ask(server, text(200))
        assert found["prompt_n"] == 1
        assert gap(expected, found) <= ROUNDING

        # It wakes with whatever is then in the model's file.
        sleep(server)
        Path(shutil.copy(tiny("gemma3"), tmp_path / "new")).replace(model)
        assert ask(server, text(200))["prompt_n"] == 200
        assert count_said(server, "the model's file has changed") == 1


@pytest.mark.parametrize("n_keep", [0, 16, -1])
def test_a_context_shift(program, tiny, n_keep):
    """Prompt and answer are one word over and over, so the shifted slot's tokens still begin with the prompt."""
    flags = "-np", 1, "-c", 256, "--context-shift", *LOSSLESS
    opening = " box" * 15
    prompt = opening + " jam" * 100
    with proxying(program, tiny(), *flags) as server:
        reply = post(
            server, "/completion", {"prompt": prompt, "n_predict": 200, "n_keep": n_keep, "logit_bias": [[" jam", 100]]}
        )
        assert reply["truncated"]
    assert stored_tokens() == (115 if n_keep < 0 else n_keep)

    longer = prompt + " jam" * 30
    (expected,) = prefill(program, tiny(), [longer])
    with proxying(program, tiny(), *flags) as server:
        assert gap(expected, ask(server, longer)) <= ROUNDING
    assert stored_tokens() == 145  # An answer that fits is stored as usual.


def test_cache_reuse_as_a_flag(program, tiny, text):
    """Older builds are passed through. With newer ones, all but the shifted KV is stored."""
    edited = text(50) + text(100, 2000)
    with proxying(program, tiny(), "--cache-reuse", 16, "-np", 1) as server:
        first = server.complete(text(50) + text(100, 1000) + text(100, 2000))
        assert server.complete(edited)["prompt_n"] < 10  # It still works.
        assert server.complete(edited + text(40, 3000))["prompt_n"] < 50
        assert count_said(server, "--cache-reuse") == 1
        is_passed_through = count_said(server, "passing every request through")
    assert is_passed_through == ("--cache-idle-slots" not in help_of(program))
    assert stored_tokens() == (0 if is_passed_through else first["prompt_n"])


def test_cache_reuse_as_a_field(program, tiny, text):
    edited = text(50) + text(100, 2000)
    with proxying(program, tiny(), "-np", 1, *LOSSLESS) as server:
        server.complete(text(50) + text(100, 1000) + text(100, 2000))
        server.complete(edited, n_cache_reuse=16)
        server.complete(edited + text(40, 3000))
    (expected,) = prefill(program, tiny(), [edited])
    with proxying(program, tiny(), *LOSSLESS) as server:
        found = ask(server, edited)
    assert found["cache_n"] == 50
    assert gap(expected, found) <= ROUNDING


def test_a_lora_for_each_request(program, tiny, text, tmp_path):
    flags = "--lora", tiny_models.tiny_lora(tmp_path / "lora.gguf"), "-np", 1
    halved = [{"id": 0, "scale": 0.5}]
    (expected,) = prefill(program, tiny(), [text(100)], *flags)
    (expected_halved,) = prefill(program, tiny(), [text(100)], *flags, lora=halved)
    assert gap(expected, expected_halved) > 10 * ROUNDING

    for _ in range(2):
        with proxying(program, tiny(), *flags, *LOSSLESS) as server:
            assert gap(expected_halved, ask(server, text(100), lora=halved)) <= ROUNDING
            found = ask(server, text(100))
            assert gap(expected, found) <= ROUNDING
            post(server, "/lora-adapters", halved)
            assert gap(expected_halved, ask(server, text(100))) <= ROUNDING
            assert count_said(server, "choose their own LoRAs") == 1
    assert found["prompt_n"] == 1
    assert stored_tokens() == 100


def test_with_a_lora_a_slot_that_has_run_nothing_keeps_what_is_restored(program, tiny, text, tmp_path):
    flags = "--lora", tiny_models.tiny_lora(tmp_path / "lora.gguf"), "-np", 3
    with proxying(program, tiny(), *flags) as server:
        ask(server, text(100))
    with proxying(program, tiny(), *flags) as server:
        assert [ask(server, text(100), id_slot=slot)["prompt_n"] for slot in (2, 1, 0)] == [1, 1, 1]


def test_a_requests_lora_does_not_reach_the_next_batch_of_the_same_size(program, tiny, text, tmp_path):
    """By itself, build 7126 runs that batch on the same compute graph, which has the first one's scales."""
    flags = "--lora", tiny_models.tiny_lora(tmp_path / "lora.gguf"), "-np", 2, "-kvu"
    (expected,) = prefill(program, tiny(), [text(100)], *flags)
    with proxying(program, tiny(), *flags, *LOSSLESS) as server:
        ask(server, text(100), lora=[{"id": 0, "scale": 0.5}], id_slot=0)
        ask(server, text(100), id_slot=1)
    with proxying(program, tiny(), *flags, *LOSSLESS) as server:
        found = ask(server, text(100))
    assert found["prompt_n"] == 1
    assert gap(expected, found) <= ROUNDING


@pytest.mark.parametrize(
    ("family", "flags"), [("gemma3", []), ("gemma3", ["--swa-full"]), ("lfm2", []), ("mamba", [])], ids=str
)
def test_a_model_that_cannot_rewind(program, tiny, text, family, flags):
    """The slot first takes checkpoints of other prompts, a short one and a long one, and is then restored."""
    flags = [*flags, "-np", 1, "-ub", 64, "-t", 1, "-fa", "off"]  # Flash attention rounds by the batch's size.
    stored, extended = text(640), text(700)
    prompts = [text(200, 3000), text(500, 5000), extended, text(690) + " jam", text(590) + " box", text(400) + " box"]
    expected = prefill(program, tiny(family), prompts, *flags)
    with proxying(program, tiny(family), *flags, *LOSSLESS) as server:
        ask(server, stored)
    with proxying(program, tiny(family), *flags, *LOSSLESS) as server:
        found = [ask(server, prompt) for prompt in prompts]
    assert found[2]["prompt_n"] == 60
    assert [gap(*pair) <= ROUNDING for pair in zip(expected, found, strict=True)] == [True] * len(prompts)


@pytest.mark.parametrize("family", ["mamba", *in_full("lfm2")])
def test_a_lookup_takes_no_checkpoint_of_a_state_that_it_does_not_have(program, tiny, text, family):
    """The slot holds all but the last token of the second prompt, which is where a checkpoint would be due."""
    with proxying(program, tiny(family), "-np", 1) as server:
        for prompt in (text(20), text(21)):
            ask(server, prompt)
        assert [line for line in said(server) if "not " in line.replace("cannot ", "")] == []


def test_a_long_batch_after_a_restore_still_sees_the_window(program, tiny, text):
    flags = "-np", 3, "-ub", 128, "-fa", "off"
    (expected,) = prefill(program, tiny("gemma3"), [text(760)], *flags)
    for prompt in (text(112), text(760)):
        with proxying(program, tiny("gemma3"), *flags, *LOSSLESS) as server:
            found = ask(server, prompt)
    assert gap(expected, found) <= ROUNDING


def test_a_windows_checkpoint_has_room_beside_other_conversations(program, tiny, text):
    """On 9222, the first slot's checkpoint takes nearly all the cells for windows, and aborts without them."""
    flags = "-np", 4, "-kvu", "-ub", 128, "-fa", "off"
    prompts = [text(600), text(100, 2000), text(100, 3000), text(100, 4000), text(598) + " box"]
    expected = prefill(program, tiny("gemma3"), prompts, *flags)
    with proxying(program, tiny("gemma3"), *flags, *LOSSLESS) as server:
        found = [ask(server, prompt) for prompt in prompts]
    assert max(map(gap, expected, found)) <= ROUNDING


@pytest.fixture
def mock(tmp_path):
    script = tmp_path / "llama-server"
    script.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{Path(__file__).with_name("mock_server.py")}" "$@"\n')
    script.chmod(0o755)
    return script


@pytest.mark.parametrize(("version", "cause"), [(5, "has version 5"), (4, "a layout that kvseq does not know")])
def test_an_unknown_layout_makes_a_plain_proxy(mock, small, monkeypatch, version, cause):
    monkeypatch.setenv("MOCK_SLOT_VERSION", str(version))
    body = {"prompt": [5, 6, 7]}
    with proxying(mock, small(), "--cache-ram", 64) as server:
        reply = post(server, "/completion", body)
        assert count_said(server, cause) == 1
        assert reply["body"] == body
        assert "--slot-save-path" not in reply["flags"]
        assert reply["flags"][reply["flags"].index("--cache-ram") + 1] == "64"

        # It cannot keep a salt's state from other requests in any other way.
        post(server, "/completion", body | {"cache_salt": "a"})
        assert post(server, "/completion", body)["body"]["cache_prompt"] is False


def test_a_websocket_passes_through(mock, small, monkeypatch):
    async def talk(port):
        async with (
            aiohttp.ClientSession() as http,
            http.ws_connect(f"http://127.0.0.1:{port}/v1/realtime?model=m") as socket,
        ):
            await socket.send_str("Hello")
            return await socket.receive_json()

    monkeypatch.setenv("MOCK_SLOT_VERSION", "5")
    with proxying(mock, small()) as server:
        assert asyncio.run(talk(server.port)) == ["m", "Hello"]
