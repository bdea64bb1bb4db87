"""A Llama with one of llama-cpp-python's multimodal chat handlers restores images, and what follows them."""

import llama_cpp
import media
import numpy as np
import pytest
import tiny_models
from support.llama import last_logits, load, prefilled, sequence_buffer
from support.marks import case_in_full, in_full
from support.multimodal import chat_handler, model_and_projector
from support.server import message
from support.texts import letters

import pykvseq

SYSTEM = message("system", letters(200))
QUESTION = letters(300, seed=1)
IMAGE = media.image(width=96)
LETTER_A = 3 + ord("a")
ROUNDING = 0.02  # in a logit


class Chat:
    """A new Llama with a handler and a cache, as a new process would have."""

    def __init__(self, files, handler="MTMDChatHandler", *, cached=True, **options):
        model, projector = files
        self.llm = load(model, chat_handler=chat_handler(projector, handler), n_threads=1, n_threads_batch=1)
        self.cache = pykvseq.attach(self.llm, level="lossless", **options) if cached else None

    def ask(self, *contents, earlier=(), n=1, token=LETTER_A):
        """Return how many tokens and media cells were evaluated for the prompt. `self.logits` are those after it."""
        llama_cpp.llama_perf_context_reset(self.llm.ctx)
        self.logits = None

        def note_prompt(_ids, scores):
            if self.logits is None:
                self.logits = last_logits(self.llm)
                counts = llama_cpp.llama_perf_context(self.llm.ctx)
                self.n_evaluated = counts.n_p_eval
            scores[token] = 1000
            return scores

        messages = [SYSTEM, *earlier, media.user(*contents)]
        processors = llama_cpp.LogitsProcessorList([note_prompt])
        self.llm.create_chat_completion(messages, max_tokens=n, temperature=0, logits_processor=processors)
        if self.cache:
            self.cache.flush()
        return self.n_evaluated


@pytest.mark.parametrize(
    ("family", "handler"),
    [
        ("llama", "Llava15ChatHandler"),
        ("qwen2vl", "Qwen25VLChatHandler"),
        ("qwen35", "MTMDChatHandler"),
        ("gemma3", "Gemma4ChatHandler"),
        *(case_in_full(family, "MTMDChatHandler") for family in ("llama", "lfm2", "mamba", "qwen2vl")),
    ],
)
def test_the_same_image_is_restored_and_no_other(tmp_path, family, handler):
    files = model_and_projector(tmp_path, family)
    plain = Chat(files, handler, cached=False)
    n_prompt = plain.ask(IMAGE, QUESTION)
    assert Chat(files, handler).ask(IMAGE, QUESTION) >= n_prompt - 1  # llama.cpp counts a lone token apart

    again = Chat(files, handler)
    assert again.ask(IMAGE, QUESTION) == 1
    assert again.cache.restored_tokens == n_prompt - 1
    assert np.abs(again.logits - plain.logits).max() < ROUNDING

    other = Chat(files, handler, reuse_edits=True)
    assert other.ask(media.image(width=96, flipped_bit=True), QUESTION) >= len(QUESTION) + 16
    assert other.cache.restored_tokens < n_prompt - len(QUESTION) - 16


@pytest.mark.parametrize("family", ["qwen2vl", *in_full("qwen35", "gemma3")])
def test_a_chat_goes_on_from_its_answer_with_more_images(tmp_path, family):
    files = model_and_projector(tmp_path, family)
    Chat(files).ask(IMAGE, "Which?", n=40)
    earlier = [media.user(IMAGE, "Which?"), message("assistant", "a" * 40)]
    chat, plain = Chat(files), Chat(files, cached=False)
    n_prompt = plain.ask(media.image(1), IMAGE, earlier=earlier)
    chat.ask(media.image(1), IMAGE, earlier=earlier)
    assert 200 + 16 + 40 < chat.cache.restored_tokens < n_prompt - 32
    assert np.abs(chat.logits - plain.logits).max() < ROUNDING
    assert Chat(files).ask(media.image(1), IMAGE, earlier=earlier) < 16  # fewer than an image has


@pytest.mark.parametrize("version", [llama_cpp.__version__, "0.3.999"], ids=["pinned", "through callbacks"])
@pytest.mark.parametrize("family", ["qwen2vl", "qwen35"])
def test_m_rope_state_comes_back_byte_for_byte(tmp_path, family, version, monkeypatch):
    if version == "0.3.999":
        monkeypatch.setattr(pykvseq._native, "bind_pinned_llama", lambda: False)
    files = model_and_projector(tmp_path, family)
    first = Chat(files)
    first.ask(IMAGE, QUESTION)
    again = Chat(files)
    assert again.ask(IMAGE, QUESTION) == 1
    # A cell is its position, its owner, x, y and its token. The cells come before any KV, of which the last may round.
    n_cell_bytes = 24 * (again.cache.restored_tokens + 1)
    assert sequence_buffer(again.llm)[:n_cell_bytes] == sequence_buffer(first.llm)[:n_cell_bytes]
    assert np.abs(again.logits - first.logits).max() < ROUNDING


@pytest.mark.parametrize("handler", ["Llava15ChatHandler", "MTMDChatHandler"])
def test_a_chat_with_no_image_is_restored(tmp_path, handler):
    files = model_and_projector(tmp_path)
    n_prompt = Chat(files, handler).ask(QUESTION)
    again = Chat(files, handler)
    assert again.ask(QUESTION) == 1
    assert again.cache.restored_tokens == n_prompt - 1


@pytest.mark.full
def test_an_answer_in_other_tokens_is_restored_with_the_image_after_it(tmp_path, tiny):
    files = tiny("qwen2vl"), model_and_projector(tmp_path, "qwen2vl")[1]
    first = Chat(files, "Llava15ChatHandler")
    (letter,) = first.llm.tokenize(b"a")
    first.ask(IMAGE, n=40, token=letter)  # The tokenizer would join those letters.
    earlier = [media.user(IMAGE), message("assistant", "a" * 40)]
    second = Chat(files, "Llava15ChatHandler")
    second.ask(media.image(1), earlier=earlier)
    assert second.cache.restored_tokens >= first.llm.n_tokens
    assert Chat(files, "Llava15ChatHandler").ask(media.image(1), earlier=earlier) == 1


def test_a_projector_that_was_replaced_misses(tmp_path):
    files = model_and_projector(tmp_path)
    chat = Chat(files)
    chat.ask(IMAGE, QUESTION)
    tiny_models.projector(files[1], side=4, seed=4)
    chat.llm.chat_handler = chat_handler(files[1])
    assert chat.ask(IMAGE, QUESTION) > len(QUESTION)
    assert chat.ask(IMAGE, QUESTION) == 1


def test_the_handler_evaluates_what_cannot_be_cached(tmp_path, caplog):
    files = model_and_projector(tmp_path)[0], tiny_models.projector(tmp_path / "one-token.gguf", side=1)
    plain, again = Chat(files, cached=False), Chat(files)
    plain.ask(IMAGE, QUESTION)
    Chat(files).ask(IMAGE, QUESTION)
    assert len(QUESTION) < again.ask(IMAGE, QUESTION) < len(QUESTION) + 50
    assert np.abs(again.logits - plain.logits).max() < ROUNDING
    assert "fewer than 4 tokens" in caplog.text
    with pytest.raises(ValueError, match="exceeds n_ctx"):
        again.ask(letters(2000))


def test_text_that_overwrites_an_image_is_not_stored_as_the_image(tmp_path):
    files = model_and_projector(tmp_path)
    chat = Chat(files)
    chat.ask(IMAGE, QUESTION)
    chat.llm.n_tokens = 150
    chat.llm.eval([7] * 450)
    prompt = chat.llm.input_ids[:600].tolist()
    chat.cache.close()
    assert prefilled(Chat(files).llm, prompt) == 1


def test_nothing_that_follows_an_image_is_calibrated_on(tmp_path, store):
    chat = Chat(model_and_projector(tmp_path), auto_calibrate=False)
    for seed in range(30):
        chat.ask(IMAGE, letters(700, seed))
    assert pykvseq.Store().compact()["bytes"] > 0
    assert list(store.glob("profiles/2/*.gguf")) == []
