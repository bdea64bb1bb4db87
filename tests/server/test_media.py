"""The patched llama-server restores images and audio, and what follows them. Each `serving` is a restart."""

import base64
import math

import media
import numpy as np
import pytest
import smolvlm
import tiny_models
from llama_server import serving
from support.command import report
from support.marks import case_in_full, in_full
from support.multimodal import model_and_projector
from support.server import LOSSLESS_SERVER, ONLY_LETTERS, message, post
from support.stock import ROUNDING
from support.store import stats
from support.texts import letters

SYSTEM = message("system", letters(200))
QUESTION = letters(300, seed=1)
N_BEFORE = 200 + 20  # more than the tokens before the user's image: the system prompt, and the markup
WIDE = media.image(width=400, height=240)  # With M-RoPE it is 375 tokens, in two chunks of the store, at 25 positions.


def seeing(files, *flags, **options):
    model, projector = files
    return serving(model, "--mmproj", projector, "-t", 1, *flags, **options)


def ask(server, *contents, **fields):
    """Return the reply's timings, with the `logprobs` of the likeliest first tokens."""
    body = {"messages": [SYSTEM, media.user(*contents)], "max_tokens": 2, "grammar": ONLY_LETTERS, "n_probs": 20}
    reply = post(server, "/v1/chat/completions", body | {"temperature": 0} | fields)
    return summary(reply, reply["choices"][0]["logprobs"]["content"])


def with_images(text, *images):
    return {"prompt_string": text, "multimodal_data": [base64.b64encode(image).decode() for image in images]}


def complete(server, prompts, **fields):
    """Send the prompts in one request, and return for each what `ask` does."""
    body = {"prompt": prompts, "n_predict": 1, "n_probs": 20, "grammar": ONLY_LETTERS} | fields
    replies = post(server, "/completion", body)
    return [summary(reply, reply["completion_probabilities"]) for reply in (replies if prompts[1:] else [replies])]


def summary(reply, answer):
    return reply["timings"] | {"logprobs": {each["id"]: each["logprob"] for each in answer[0]["top_logprobs"]}}


def gap(expected, found):
    likeliest = list(expected["logprobs"].items())[:10]
    return max(abs(value - found["logprobs"].get(token, -math.inf)) for token, value in likeliest)


@pytest.mark.parametrize(
    ("family", "kind", "medium"),
    [
        ("llama", "fixed", media.image()),
        ("qwen2vl", "grid", WIDE),
        ("qwen35", "grid", WIDE),
        ("llama", "audio", media.sound()),
        case_in_full("gemma3", "fixed", media.image()),
        case_in_full("lfm2", "fixed", media.image()),
        case_in_full("mamba", "fixed", media.image()),
        case_in_full("qwen2vl", "audio", media.sound(seconds=40)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_same_medium_is_restored_and_no_other(tmp_path, family, kind, medium):
    files = model_and_projector(tmp_path, family, kind)
    alike = medium[:-2] + bytes([medium[-2] ^ 1]) + medium[-1:]
    with seeing(files, *LOSSLESS_SERVER) as server:
        first = ask(server, medium, QUESTION)
    with seeing(files, *LOSSLESS_SERVER) as server:
        again = ask(server, medium, QUESTION)
    with seeing(files, *LOSSLESS_SERVER, "--reuse-edits") as server:
        other = ask(server, alike, QUESTION)
    with seeing(files, *LOSSLESS_SERVER) as server:
        asked_anew = ask(server, medium, "And now?")
        expected = ask(server, medium, "And now?", cache_prompt=False)

    assert (first["cache_n"], again["prompt_n"]) == (0, 1)
    assert gap(first, again) < ROUNDING
    assert 200 < other["cache_n"] < N_BEFORE + len("<|vision_start|>")
    assert asked_anew["prompt_n"] < 45  # the question and the markup, but not the medium
    assert gap(expected, asked_anew) < ROUNDING


def test_another_projector_or_other_settings_miss(tmp_path):
    def reused(*flags, seed=3):
        with seeing(model_and_projector(tmp_path, "qwen2vl", seed=seed), *flags) as server:
            return ask(server, media.image(), QUESTION)["cache_n"]

    assert reused() == 0
    assert 200 < reused(seed=4) < N_BEFORE + 20
    assert 200 < reused("--image-max-tokens", 100) < N_BEFORE + 20  # which leaves this image as many tokens
    assert reused() > 500


@pytest.mark.parametrize("family", ["qwen2vl", *in_full("llama", "qwen35")])
def test_images_may_open_a_prompt_follow_each_other_and_end_it(tmp_path, family):
    files = model_and_projector(tmp_path, family)
    a, b = media.image(1, width=96), media.image(2, height=96)

    def show(server, *images):
        marker = server.http.get("/props").json()["media_marker"]
        return complete(server, [with_images(f"{marker}{marker}{letters(100)}{marker}", *images)])[0]

    with seeing(files, *LOSSLESS_SERVER) as server:
        first = show(server, a, b, a)
    with seeing(files, *LOSSLESS_SERVER) as server:
        again = show(server, a, b, a)
        swapped = show(server, b, a, a)
    assert again["prompt_n"] == 1
    assert gap(first, again) < ROUNDING < gap(first, swapped)
    assert swapped["cache_n"] < 25


@pytest.mark.parametrize("family", ["qwen2vl", *in_full("gemma3")])
def test_compressed_entries_with_images_restore_and_verify(tmp_path, family, either_tier):
    files = model_and_projector(tmp_path, family)
    with seeing(files) as server:
        first = ask(server, WIDE, QUESTION)
    report("cache", "compact")
    assert stats()["hot_bytes"] == 0
    assert report("cache", "verify")["repairs"] == []
    with seeing(files) as server:
        again = ask(server, WIDE, QUESTION)
    assert again["prompt_n"] == 1
    assert gap(first, again) < 0.3


@pytest.mark.parametrize("family", ["qwen2vl", *in_full("qwen35", "gemma3")])
def test_requests_that_arrive_together_encode_their_image_once(tmp_path, family):
    with seeing(model_and_projector(tmp_path, family), "-np", 3, "-kvu", *LOSSLESS_SERVER) as server:
        marker = server.http.get("/props").json()["media_marker"]
        prompts = [with_images(f"{letters(200)}{marker}{QUESTION} {end}", WIDE) for end in ("one?", "two?", "six?")]
        together = complete(server, prompts)
        alone = complete(server, prompts, cache_prompt=False)
    assert sum(reply["prompt_n"] for reply in together) < 1.2 * alone[0]["prompt_n"]
    assert max(map(gap, alone, together)) < ROUNDING


def test_an_image_too_short_to_name_ends_what_is_cached(tmp_path):
    model, _ = model_and_projector(tmp_path)
    files = model, tiny_models.projector(tmp_path / "one-token.gguf", side=1)
    for n_least in (0, 200):
        with seeing(files) as server:
            assert n_least <= ask(server, media.image(), QUESTION)["cache_n"] < N_BEFORE + 20
            assert "fewer than 4 tokens is not cached" in server.log


@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen2vl", "llama"])
def test_a_draft_model_is_restored_with_the_image(tmp_path, tiny, family):
    files = tiny(family), model_and_projector(tmp_path, family)[1]
    drafting = "-md", files[0], "--spec-type", "draft-simple", "--spec-draft-p-min", 0, *LOSSLESS_SERVER
    for _ in range(2):
        with seeing(files, *drafting) as server:
            again = server.chat([media.user(WIDE, QUESTION)], 20)
    assert again["prompt_n"] == 1
    # The draft is the model itself, so it is right unless it lacks the prompt.
    assert again["draft_n_accepted"] > 0.8 * again["draft_n"] > 0


@pytest.mark.full
def test_smolvlm_sees_a_restored_image():
    def square(colour):
        pixels = np.full((64, 64, 3), 255, np.uint8)
        pixels[16:48, 16:48] = colour
        return media.pixmap(pixels)

    def rows(first, last):
        return "".join(f"Shelf {i} holds {i * 7 % 90} jars of plum jam.\n" for i in range(first, last))

    def ask_after_a_restart(image):
        question = media.user(image, rows(100, 160), "What colour is the square in the image?")
        with seeing(smolvlm.fetch(), "--image-max-tokens", 64, "--kvseq-hot-size", 0) as server:
            return server.chat([message("system", rows(0, 5)), question], 8)

    first = ask_after_a_restart(square((255, 0, 0)))
    again = ask_after_a_restart(square((255, 0, 0)))
    other = ask_after_a_restart(square((0, 0, 255)))
    assert again["cache_n"] >= 0.95 * first["prompt_n"]
    assert "red" in again["text"].lower()
    assert other["cache_n"] < 90
    assert "blue" in other["text"].lower()
