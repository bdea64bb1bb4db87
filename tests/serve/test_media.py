"""Behind `kvseq serve`, prompts with images and audio are cached if the server saves slots that hold them."""

import base64

import media
import pytest
import tiny_models
from llama_server import PROGRAM, proxying, serving
from support.command import LOSSLESS
from support.marks import case_in_full
from support.server import message, post
from support.stock import ROUNDING, gap, rows

import pykvseq

FLAGS = "-t", 1, "-fa", "off"


def ask(server, chat, **fields):
    body = {"messages": chat, "max_tokens": 1, "n_probs": 20, "temperature": 0, "logit_bias": [[" jam", 100]]}
    result = post(server, "/v1/chat/completions", body | fields)
    likeliest = result["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    return result["timings"] | {"logprobs": {each["id"]: each["logprob"] for each in likeliest}}


def chat_about(*contents):
    return [message("system", rows(0, 5)), media.user(*contents, rows(100, 120))]


def write_projector(kind, path):
    if kind == "image":
        return tiny_models.projector(path, side=8)
    return {"grid": media.grid_projector, "audio": media.audio_projector}[kind](path)


@pytest.mark.parametrize(
    ("family", "kind"), [("llama", "image"), case_in_full("qwen2vl", "grid"), case_in_full("llama", "audio")]
)
def test_what_follows_a_medium_is_restored_with_the_same_one_only(tiny, tmp_path, store, family, kind):
    """The patched server is upstream's, as long as its own cache is off."""
    flags = *FLAGS, "--mmproj", write_projector(kind, tmp_path / "projector.gguf")
    same, alike = media.image(0, 96, 64), media.image(0, 96, 64, flipped_bit=True)
    if kind == "audio":
        same, alike = media.sound(0), media.sound(1)
    chats = [
        chat_about(same),
        chat_about(alike),
        [*chat_about(same), message("assistant", "Jam."), media.user(alike, "And this?")],
    ]
    with serving(tiny(family), *flags, program=PROGRAM, kvseq=False) as server:
        expected = [ask(server, chat, cache_prompt=False) for chat in chats]
    with proxying(PROGRAM, tiny(family), *flags, *LOSSLESS) as server:
        ask(server, chats[0])
    with proxying(PROGRAM, tiny(family), *flags, *LOSSLESS, "-np", 1) as server:
        found = [ask(server, chat) for chat in chats]
        assert ask(server, chats[0], cache_salt="a")["cache_n"] == 0
    assert max(map(gap, expected, found)) <= ROUNDING
    assert found[0]["prompt_n"] == 1
    assert 70 < found[1]["cache_n"] < 90  # the text before the medium
    assert found[2]["cache_n"] > expected[0]["prompt_n"] - 10

    assert any((store / "media-layouts").iterdir())
    pykvseq.Store().purge()
    assert not (store / "media-layouts").exists()


@pytest.mark.full
def test_another_projector_or_a_damaged_layout_costs_only_a_miss(tiny, tmp_path, store):
    def reused(projector):
        with proxying(PROGRAM, tiny("qwen2vl"), *FLAGS, "--mmproj", projector) as server:
            return ask(server, chat_about(media.image()))["cache_n"]

    projector = media.grid_projector(tmp_path / "projector.gguf")
    assert reused(projector) == 0
    (layout,) = (store / "media-layouts").iterdir()
    layout.write_text(layout.read_text().replace("-1, ", "", 1))
    assert reused(projector) < 90
    assert reused(projector) > 300
    assert reused(media.grid_projector(projector, seed=4)) < 90


@pytest.mark.full
def test_two_images_on_the_messages_route(tiny, tmp_path):
    sources = [
        {"type": "base64", "media_type": "image/png", "data": base64.b64encode(media.image(seed)).decode()}
        for seed in (0, 1)
    ]
    content = [*({"type": "image", "source": source} for source in sources), {"type": "text", "text": rows(0, 20)}]
    body = {"messages": [message("user", content)], "max_tokens": 1, "temperature": 0}
    flags = *FLAGS, "--mmproj", tiny_models.projector(tmp_path / "projector.gguf", side=8)
    n_evaluated = []
    for _ in range(2):
        with proxying(PROGRAM, tiny(), *flags) as server:
            n_evaluated.append(post(server, "/v1/messages", body)["usage"]["input_tokens"])
    assert n_evaluated[0] > 400
    assert n_evaluated[1] == 1
