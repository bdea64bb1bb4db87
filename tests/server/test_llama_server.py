"""The patched llama-server, over HTTP. Each `serving` is a restart."""

import base64
import json
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import tiny_models
from builds import shared_library
from llama_server import PROGRAM, serving, wait_until
from support import ROOT, in_full, kvseq, load, prefilled, report, run

import pykvseq

LOSSLESS = ("--kvseq-level", "lossless")
CONVERSATIONS = ROOT.parent / "shared" / "corpus" / "agent-conversations.jsonl"


def stored_tokens():
    return pykvseq.Store().stats()["tokens"]


def test_a_restart_forgets_nothing(model, text):
    messages = [{"role": "system", "content": text(200, 3000)}, {"role": "user", "content": "What is a block?"}]
    with serving(model) as server:
        assert server.complete(text(2048))["prompt_n"] == 2048
        first = server.chat(messages, 12)
    with serving(model) as server:
        assert server.complete(text(2048))["prompt_n"] == 1
        messages += [{"role": "assistant", "content": first["text"]}, {"role": "user", "content": "And a name?"}]
        held = first["cache_n"] + first["prompt_n"] + first["predicted_n"] - 1
        assert server.chat(messages)["cache_n"] == held
        assert (server.metric("kvseq_hits_total"), server.metric("kvseq_tokens_restored_total")) == (2, 2047 + held)
        assert server.metric("kvseq_store_bytes") > 1e6
        assert "restored 2047 tokens, hits = 1, store size = " in server.log


@pytest.mark.parametrize(
    "flags", [["-np", 3], ["-np", 3, "-kvu"], *in_full(["-np", 1], ["-fa", "off"], ["-ctk", "q8_0"])], ids=str
)
def test_a_restore_appends_exactly_what_was_stored(model, text, flags):
    with serving(model, *flags, *LOSSLESS) as server:
        server.complete(text(600), id_slot=0)
        expected = server.complete(text(600), 12, id_slot=0)["text"]
    with serving(model, *flags, *LOSSLESS) as server:
        server.complete(text(300), id_slot=2)
        again = server.complete(text(600), 12, id_slot=2)
        assert (again["prompt_n"], again["text"]) == (1, expected)
        assert server.metric("kvseq_tokens_restored_total") == 299 + 299


def test_it_shares_a_store_with_the_command_and_python(model, text, tmp_path):
    folder = tmp_path / "elsewhere"
    run(model, text(200), "-fa", "off", "--dir", folder, "--namespace", "team")
    with serving(model, "-np", 2, "--kvseq-dir", folder) as server:
        assert server.complete(text(300), cache_salt="team")["prompt_n"] == 100
    llm = load(model)
    with pykvseq.attach(llm, folder, namespace="team"):
        assert prefilled(llm, text(300)) == 1


@pytest.mark.parametrize("flags", [["-np", 1], []], ids=["one slot", "unified"])
def test_nothing_is_reused_across_salts(model, text, flags):
    with serving(model, *flags) as server:
        for expected in (150, 1):
            for salt in ("a", "b", None):
                assert server.complete(text(150), cache_salt=salt)["prompt_n"] == expected
        with pytest.raises(openai.BadRequestError, match="cache_salt"):
            server.complete("Hi", cache_salt=7)
    with serving(model, *flags) as server:
        assert [server.complete(text(150), cache_salt=salt)["prompt_n"] for salt in "cb"] == [150, 1]


def test_without_the_flag_or_cache_prompt_nothing_is_kept(model, text, store):
    with serving(model, kvseq=False) as server:
        assert [server.complete(text(50), cache_salt=salt)["prompt_n"] for salt in "ab"] == [50, 1]
        assert "kvseq" not in server.http.get("/metrics").text
    assert not store.exists()
    run(model, text(50))
    with serving(model) as server:
        assert server.complete(text(90), cache_prompt=False)["prompt_n"] == 90
    assert stored_tokens() == 50


def test_each_request_has_its_own_loras(model, text, tmp_path):
    adapter = tiny_models.lora(tmp_path / "a.gguf")
    run(model, text(100), "--lora-scaled", f"{adapter}:0.5")
    for expected in ([1, 100, 100], [1, 1, 1]):
        with serving(model, "--lora", adapter) as server:
            counts = [server.complete(text(100), lora=[{"id": 0, "scale": x}])["prompt_n"] for x in (0.5, 1, 0)]
            assert counts == expected
    assert run(model, text(100))["cached_tokens"] == 99


def test_a_cancelled_request_is_saved_and_a_cancelled_restore_is_harmless(model, text):
    with serving(model, "-np", 1, *LOSSLESS) as server:
        with server.stream(text(1000), 3000) as stream:
            next(stream)
        wait_until(lambda: stored_tokens() >= 1000)
        expected = server.complete(text(1000), 8)["text"]
    with serving(model, "-np", 1, "--cache-ram", 0, *LOSSLESS) as server:
        for _ in range(3):
            server.complete("Hi")
            server.stream(text(1000), 100).close()
        assert server.complete(text(1000), 8)["text"] == expected


def test_shifted_cells_are_never_stored(model, text):
    flags = "-np", 1, "-c", 256, "--context-shift", "--cache-reuse", 16, *LOSSLESS
    with serving(model, *flags) as server:
        shifted = server.http.post(
            "/completion",
            json={
                "prompt": text(240),
                "n_predict": 30,
                "n_keep": 20,
                "n_discard": 100,
                "ignore_eos": True,
                "return_tokens": True,
            },
        ).json()
        assert shifted["truncated"]
        prompt = server.tokenize(text(240))
        held = prompt[:20] + prompt[120:] + shifted["tokens"][:-1]
        assert server.complete([*held, 5, 6])["prompt_n"] == 2
        assert server.complete(held[:10] + held[30:])["prompt_n"] < 10  # by --cache-reuse
    assert stored_tokens() == 255


def test_sleep_and_sigterm_flush(model, text):
    with serving(model, "--sleep-idle-seconds", 1) as server:
        server.complete(text(200))
        wait_until(lambda: "entering sleeping state" in server.log)
        assert server.complete(text(200))["prompt_n"] == 1
        with server.stream(text(300, 3000), 3000) as stream:
            next(stream)
            server.process.terminate()
            wait_until(lambda: stored_tokens() >= 500)  # though the open stream keeps the process alive
        assert server.process.wait(60) == 0
    assert run(model, text(300, 3000))["cached_tokens"] == 299


# Once the file CUE exists, the main loop gets SIGTERM as it is about to wait, when it holds the lock on its queue.
INTERRUPTER = """
#include <dlfcn.h>
#include <signal.h>
#include <unistd.h>
typedef int Wait(void *, void *, int, void *);
int pthread_cond_clockwait(void *condition, void *mutex, int clock, void *until) {
    if (gettid() == getpid() && unlink(CUE) == 0) raise(SIGTERM);
    return ((Wait *)dlsym(RTLD_NEXT, "pthread_cond_clockwait"))(condition, mutex, clock, until);
}
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it preloads a library as glibc does")
def test_sigterm_while_the_queue_is_locked_still_flushes(tiny, text, tmp_path, monkeypatch):
    library, cue = tmp_path / "interrupter.so", tmp_path / "cue"
    shared_library(library, INTERRUPTER, "-D_GNU_SOURCE", f'-DCUE="{cue}"')
    monkeypatch.setenv("LD_PRELOAD", str(library))
    with serving(tiny("llama")) as server:
        server.complete(text(200))
        cue.touch()
        assert server.process.wait(30) == 0
    assert stored_tokens() >= 200


def test_the_store_is_sound_after_sigkill(model, text):
    with serving(model, *LOSSLESS) as server:
        server.complete(text(300))
        expected = server.complete(text(300), 8)["text"]
        wait_until(lambda: stored_tokens() >= 300)
        server.complete(text(800))
        server.process.kill()
    kvseq("cache", "verify")
    with serving(model, *LOSSLESS) as server:
        again = server.complete(text(300), 8)
    assert (again["prompt_n"], again["text"]) == (1, expected)
    assert report("cache", "verify")["repairs"] == []


def test_a_full_context_makes_room_for_a_restore(model, text):
    run(model, text(700))
    with serving(model, "-c", 1024, "-np", 2, "-kvu", "--cache-ram", 0) as server:
        server.complete(text(600, 3000), id_slot=0)
        assert server.complete(text(700), id_slot=1)["prompt_n"] == 1


@pytest.mark.full
def test_a_draft_model_is_restored_too(model, requantized, text):
    def ask():
        with serving(model, "-np", 1, "-md", requantized, "--spec-type", "draft-simple", *LOSSLESS) as server:
            outcomes = [server.complete(text(400), 24) for _ in range(2)]
        return [(outcome["prompt_n"], outcome["draft_n_accepted"], outcome["text"]) for outcome in outcomes]

    def stats():
        return pykvseq.Store().stats()

    run(model, text(400), "--level", "lossless")
    caught_up, in_memory = ask()  # the target is restored, and the draft prefilled
    assert caught_up[0] == 1
    assert in_memory[1] > 5
    assert run(requantized, text(400), "--level", "lossless")["cached_tokens"] == 399
    before = stats()["tokens"]
    assert ask()[0] == in_memory
    assert stats()["tokens"] == before


@pytest.mark.full
@pytest.mark.parametrize("kind", ["eagle3", "mtp"])
def test_a_drafter_that_reads_the_target_is_restored_too(tiny, text, kind):
    flags = ["-np", 1, "-c", 1024, "--spec-type", f"draft-{kind}", *LOSSLESS]
    model = tiny("mtp" if kind == "mtp" else "llama")
    flags += ["-md", tiny("eagle3")] if kind == "eagle3" else []
    with serving(model, *flags) as server:
        server.complete(text(300), 16)
        expected = server.complete(text(300), 16)
    assert len(pykvseq.Store().list()["entries"]) == 2
    with serving(model, *flags) as server:
        again = server.complete(text(300), 16)
        assert "Drafts may degrade" not in server.log
    assert (again["prompt_n"], again["text"]) == (1, expected["text"])
    assert again["draft_n"] == expected["draft_n"] > 0


def test_the_trie_drafts_an_answer_seen_before_in_its_namespace_alone(model, text):
    flags = "--spec-type", "kvseq-trie", *LOSSLESS
    prompt = "Here is a story about a lighthouse keeper and a storm.\n\n"
    with serving(model, *flags) as server:
        first = server.complete(prompt, 64, cache_salt="a")
    with serving(model, *flags) as server:
        other, again = (server.complete(prompt, 64, cache_salt=salt) for salt in "ba")
    assert first.get("draft_n", 0) == other.get("draft_n", 0) == 0
    assert again["draft_n_accepted"] >= 8
    assert again["text"][:30] == first["text"][:30]


def conversations(text):
    if CONVERSATIONS.exists():
        return [json.loads(line)["messages"] for line in CONVERSATIONS.read_text().splitlines()]
    dice = random.Random(0)
    return [
        [{"role": "system", "content": text(1400)}]
        + [
            {"role": role, "content": text(dice.randrange(10, 80), dice.randrange(9000))}
            for role in ["user", "assistant"] * 10
        ]
        for _ in range(12)
    ]


@pytest.mark.full
@pytest.mark.parametrize("weights", ["tiny", "real"])
def test_four_clients_across_a_restart(model, tiny, text, weights):
    model, everything = model if weights == "real" else tiny("llama"), conversations(text)
    # The longest conversation is longer than the model was trained for.
    flags = "-np", 4, "-c", 4 * 16384, "--override-kv", "llama.context_length=int:16384"
    queues = [
        [chat[: i + 1] for chat in everything[client::4] for i in range(len(chat)) if chat[i]["role"] == "user"]
        for client in range(4)
    ]
    seen, reusable, reused = set(), 0, 0
    for half in (0, 1):
        with serving(model, *flags) as server, ThreadPoolExecutor(4) as pool:
            parts = [queue[len(queue) // 2 :] if half else queue[: len(queue) // 2] for queue in queues]
            reused += sum(pool.map(lambda part: sum(server.chat(asked)["cache_n"] for asked in part), parts))
            for asked in (asked for part in parts for asked in part):
                prompt = server.http.post("/apply-template", json={"messages": asked}).json()["prompt"]
                prefix = None
                for token in server.tokenize(prompt)[:-1]:
                    prefix = hash((prefix, token))
                    reusable += prefix in seen
                    seen.add(prefix)
    print(f"{sum(map(len, queues))} requests reused {reused} of {reusable} tokens")
    assert reused >= 0.9 * reusable > 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--kvseq", "--kvseq-level", "best"], "unknown level 'best'"),
        (["--kvseq", "--kvseq-max-size", "lots"], "not a size"),
        (["--spec-type", "kvseq-trie"], "need --kvseq"),
    ],
)
def test_bad_flags(tiny, flags, cause):
    command = [PROGRAM, "-m", tiny("llama"), "--host", "127.0.0.1", "--port", "0", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert cause in done.stderr


def test_a_patch_that_does_not_fit_changes_nothing(tmp_path):
    for name in ("include", "src", "common", "tools/server"):
        shutil.copytree(ROOT / "build" / "server" / "source" / name, tmp_path / name)
    apply = [ROOT / "patches" / "apply.sh", tmp_path]
    assert "already" in subprocess.run(apply, capture_output=True, text=True).stderr
    for patch in (ROOT / "patches").glob("*.patch"):
        subprocess.run(["patch", "-sRp1", "-d", tmp_path, "-i", patch], check=True)
    (tmp_path / "tools" / "server" / "server-context.cpp").write_text("int main() {}\n")
    done = subprocess.run(apply, capture_output=True, text=True)
    assert done.returncode == 1
    assert "0003-server.patch does not fit" in done.stderr
    assert "get_range" not in (tmp_path / "include" / "llama.h").read_text()


def test_the_text_before_an_image_is_cached_and_nothing_after_it(tiny, text, tmp_path):
    def ask(shade):
        image = base64.b64encode(b"P6 32 32 255\n" + bytes([shade]) * 3072).decode()
        parts = [{"type": "image_url", "image_url": {"url": f"data:image/x-portable-pixmap;base64,{image}"}}]
        messages = [
            {"role": "system", "content": text(200)},
            {"role": "user", "content": [*parts, {"type": "text", "text": text(50)}]},
        ]
        with serving(
            tiny("llama"), "--mmproj", tiny_models.projector(tmp_path / "mmproj.gguf"), "--kvseq-level", "lossless"
        ) as server:
            return server.chat(messages, 6)

    first, same, other = ask(0), ask(0), ask(255)
    assert (first["cache_n"], same["text"]) == (0, first["text"])
    assert 200 < same["cache_n"] == other["cache_n"] == pykvseq.Store().stats()["tokens"] - 1 < 220


def test_a_salt_has_a_limit(tiny):
    with serving(tiny("llama")) as server:
        server.complete("Hi", cache_salt="a" * 4096)
        with pytest.raises(openai.BadRequestError, match=r"cache_salt.*limit of 4096 bytes"):
            server.complete("Hi", cache_salt="a" * 10_000_000)
