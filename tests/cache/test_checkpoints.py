"""A model that cannot rewind hits through checkpoints, in each front end, and few of those reach the disk.

These models are random, so they are judged by their logits.
"""

import contextlib
import itertools
import os

import gguf
import numpy as np
import pytest
import tiny_models
from disk import locked
from llama_server import serving
from support.command import LOSSLESS, kvseq, restored, run
from support.llama import last_logits, load
from support.marks import case_in_full
from support.records import KIND_OFFSET, Record
from support.server import LOSSLESS_SERVER, message, render

import pykvseq

FAMILIES = ["gemma3", "lfm2", "mamba"]  # sliding window, hybrid, recurrent
GENERATION_PROMPT = "\n<|im_start|>assistant\n"
N_GENERATION_PROMPT = 5  # tokens
LOGIT_ROUNDING = 0.02


def history(*messages):
    """Spell a system prompt and the turns after it as SmolLM2's template does, up to the last message's end."""
    roles = itertools.chain(["system"], itertools.cycle(["user", "assistant"]))
    return "\n".join(f"<|im_start|>{role}\n{content}<|im_end|>" for role, content in zip(roles, messages, strict=False))


def prompt_of(*messages):
    return history(*messages) + GENERATION_PROMPT


def ask_after_a_restart(front_end, model, prompt):
    """Return how many of the prompt's tokens were evaluated, and the answer."""
    if front_end == "command":
        outcome = run(model, prompt, *LOSSLESS, n=6)
        return outcome["prompt_tokens"] - outcome["cached_tokens"], outcome["text"]
    if front_end == "server":
        with serving(model, *LOSSLESS_SERVER, "-np", 2) as server:
            outcome = server.complete(prompt, 6)
        return outcome["prompt_n"], outcome["text"]
    with contextlib.closing(load(model)) as llm:
        cache = pykvseq.attach(llm, level="lossless")
        reply = llm(prompt, max_tokens=6, temperature=0)
        return reply["usage"]["prompt_tokens"] - cache.restored_tokens, reply["choices"][0]["text"]


@pytest.mark.parametrize("front_end", ["command", "python", "server"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_conversation_hits_however_it_goes_on(tiny, text, vocabulary, family, front_end):
    def n_tokens(spelled):
        return len(vocabulary.tokenize(spelled.encode(), special=True))

    def check_reuse(prompt, *, shared):
        n_evaluated, _ = ask_after_a_restart(front_end, tiny(family), prompt)
        assert n_evaluated <= n_tokens(prompt) - n_tokens(shared) + N_GENERATION_PROMPT

    system = text(150)
    chat = [system, text(60, 1000), text(40, 2000), text(50, 3000)]
    _, answer = ask_after_a_restart(front_end, tiny(family), prompt_of(*chat))
    assert ask_after_a_restart(front_end, tiny(family), prompt_of(*chat)) == (1, answer)

    edited = [*chat[:-1], text(50, 4000)]
    check_reuse(prompt_of(*edited), shared=history(*chat[:-1]))
    continued = [*chat, "An answer without its reasoning.", "Go on."]
    check_reuse(prompt_of(*continued), shared=history(*chat))
    new_chat = [system, text(30, 5000)]
    check_reuse(prompt_of(*new_chat), shared=history(system))


def test_gpt_oss_has_checkpoints_where_its_messages_end(tmp_path):
    markup = ["<s>", "</s>", "<|start|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"]
    types = [gguf.TokenType.UNKNOWN] + [gguf.TokenType.CONTROL] * len(markup) + [gguf.TokenType.BYTE] * 256
    writer = gguf.GGUFWriter(tmp_path / "vocabulary.gguf", "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", *markup, *(f"<0x{byte:02X}>" for byte in range(256))])
    writer.add_token_types(types)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    model = tiny_models.tiny(tmp_path / "model.gguf", "gemma3", tmp_path / "vocabulary.gguf")

    system = f"<|start|>system<|message|>{'Be_brief.' * 20}<|end|>"
    n_system = len(load(model).tokenize(system.encode(), special=True))
    assert restored(model, f"{system}<|start|>user<|message|>Why?<|end|><|start|>assistant") == 0
    assert restored(model, f"{system}<|start|>user<|message|>How?<|end|><|start|>assistant") == n_system


@pytest.mark.parametrize("family", FAMILIES)
def test_a_fork_inside_a_message_hits_the_third_time(tiny, text, family):
    """The second prompt shows where prompts part, so its prefill takes a checkpoint there."""
    assert [restored(tiny(family), text(200) + ending * 20) for ending in ("☃", " a", " b")] == [0, 0, 200]


@pytest.mark.parametrize("family", ["gemma3", "lfm2"])
def test_front_ends_share_checkpoints_whatever_their_layout(tiny, text, family):
    for front_end, expected in [("server", 100), ("python", 1), ("command", 1)]:
        n_evaluated, _ = ask_after_a_restart(front_end, tiny(family), text(100))
        assert n_evaluated == expected
    assert restored(tiny(family), text(100), "-fa", "off", *LOSSLESS) == 99


@pytest.mark.parametrize("family", FAMILIES)
def test_a_restored_state_is_never_trimmed_too_far(tiny, text, family):
    def logits_after_one_more_token(llm, count):
        llm.eval([next(llm.generate(llm.tokenize(text(count).encode()), temp=0))])
        return llm.scores[count].copy()

    expected = logits_after_one_more_token(load(tiny(family), logits_all=True), 90)
    run(tiny(family), text(100), *LOSSLESS)
    llm = load(tiny(family), logits_all=True)
    with pykvseq.attach(llm, level="lossless") as cache:
        logits_after_one_more_token(llm, 100)
        assert cache.restored_tokens == 99
        np.testing.assert_allclose(logits_after_one_more_token(llm, 90), expected, atol=LOGIT_ROUNDING)


def test_the_server_does_not_trim_into_a_lost_window(tiny, text):
    flags = "--swa-full", "-np", 1, *LOSSLESS_SERVER
    with serving(tiny("gemma3"), *flags) as server:
        server.complete(text(100))
    with serving(tiny("gemma3"), *flags) as server:
        assert server.complete(text(100))["prompt_n"] == 1
        assert server.complete(text(92))["prompt_n"] == 92  # the restore brought only the last window
        assert server.complete(text(80))["prompt_n"] == 1  # that prefill brought every position


def test_lossless_never_takes_a_checkpoint_that_followed_a_lossy_restore(tiny, text):
    model = tiny("lfm2")
    run(model, text(100), *LOSSLESS)
    assert restored(model, text(60)) == 0
    assert restored(model, text(60), *LOSSLESS) == 0


def checkpoint_sizes(store):
    sizes = {}
    for path in store.glob("store/2/*.rec"):
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:  # a save may be thinning them
            file.seek(KIND_OFFSET)
            if file.read(1)[0] == Record.CHECKPOINT:
                sizes[path] = file.seek(0, os.SEEK_END)
    return sizes


class Chat:
    """A conversation in tokens on a Llama, which notes in `written` each checkpoint that reaches the disk."""

    def __init__(self, model, system, store, keeps_answers):
        self.llm = load(model, n_ctx=32768)
        self.store = store
        self.keeps_answers = keeps_answers
        self.message_end = self.llm.tokenize(b"<|im_end|>\n<|im_start|>", special=True)
        self.tokens = self.llm.tokenize(system.encode()) + self.message_end
        self.written = {}

    def ask(self, question):
        """Return how many of the prompt's tokens were evaluated."""
        self.tokens += question + self.message_end
        self.llm.evaluated.clear()
        answer = list(itertools.islice(self.llm.generate(self.tokens, temp=0), 8))
        n_evaluated = sum(self.llm.evaluated) - (len(answer) - 1)
        if not self.keeps_answers:
            answer = [question[0] + 300] * 4  # other tokens, as if a template had dropped the reasoning
        self.tokens += answer + self.message_end
        self.written |= checkpoint_sizes(self.store)
        return n_evaluated

    def check_write_amplification(self):
        kept = checkpoint_sizes(self.store)
        self.written |= kept
        print(f"wrote {len(self.written)}, {sum(self.written.values())} B; kept {len(kept)}, {sum(kept.values())} B")
        assert len(kept) <= 9 < len(self.written)
        assert sum(self.written.values()) <= 10 * sum(kept.values())


# A short turn adds fewer tokens than this. After a restart, the newest checkpoint on disk may be 128 more behind.
SHORT_TURN = 30
SHORT_TURN_AFTER_A_RESTART = SHORT_TURN + 128

either_answers = pytest.mark.parametrize("keeps_answers", [True, False], ids=["as generated", "reasoning dropped"])
long_chats = pytest.mark.parametrize(
    ("family", "n_turns"), [("lfm2", 40), *(case_in_full(family, 200) for family in FAMILIES)]
)


@either_answers
@long_chats
def test_short_turns_between_restarts_write_few_checkpoints(tiny, text, store, keeps_answers, family, n_turns):
    chat = Chat(tiny(family), text(100), store, keeps_answers)
    for turn in range(n_turns):
        with pykvseq.attach(chat.llm):
            assert chat.ask([100 + turn] * 10) <= SHORT_TURN_AFTER_A_RESTART
    chat.check_write_amplification()

    with pykvseq.attach(chat.llm) as cache:
        next(chat.llm.generate(chat.tokens[:103] + [7] * 10))
    assert cache.restored_tokens == 101  # the checkpoint after the system prompt is still there


@either_answers
@long_chats
def test_long_turns_in_one_process_write_few_checkpoints(tiny, text, store, keeps_answers, family, n_turns):
    chat = Chat(tiny(family), text(100), store, keeps_answers)
    with pykvseq.attach(chat.llm):
        for turn in range(n_turns):
            chat.ask([100 + turn] * 140)
    chat.check_write_amplification()
    with pykvseq.attach(chat.llm):
        assert chat.ask([7] * 10) <= SHORT_TURN_AFTER_A_RESTART


@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoint_that_is_not_written_restores_from_memory(tiny, text, store, family):
    n_turns = 12
    chat = Chat(tiny(family), text(100), store, keeps_answers=False)
    with pykvseq.attach(chat.llm, level="lossless") as cache:
        for turn in range(n_turns):
            n_evaluated = chat.ask([100 + turn] * 10)
            if turn > 0:
                assert n_evaluated <= SHORT_TURN
            cache.flush()
        next_token = next(chat.llm.generate(chat.tokens, temp=0))
        logits = last_logits(chat.llm)
    assert len(chat.written) < 2 * n_turns  # though each turn takes four

    plain = load(tiny(family))
    assert next(plain.generate(chat.tokens, temp=0)) == next_token
    np.testing.assert_allclose(logits, last_logits(plain), atol=LOGIT_ROUNDING)


def test_tokens_that_wait_to_be_saved_get_no_second_set_of_checkpoints(tiny, text, store):
    """The prefill stops at each checkpoint. One behind the newest would be written, only to be thinned away."""
    llm = load(tiny("lfm2"))
    opening = llm.tokenize(prompt_of(text(100), text(100, 1000)).encode(), special=True)

    def batch_sizes(tokens):
        llm.reset()
        llm.evaluated.clear()
        next(llm.generate(tokens))
        return llm.evaluated

    with pykvseq.attach(llm) as cache:
        batch_sizes([7] * 20)
        cache.flush()
        with locked(store):
            assert len(batch_sizes(opening)) == 4
            assert batch_sizes(opening + [7] * 30) == [len(opening), 29, 1]


def test_warm_writes_its_checkpoint_however_near_the_one_before(tiny):
    messages = [f"Message {i}." for i in range(12)]
    for count in range(2, 13, 2):
        kvseq("warm", "-m", tiny("lfm2"), "-p", prompt_of(*messages[:count]))
    outcome = run(tiny("lfm2"), prompt_of(*messages))
    assert outcome["cached_tokens"] == outcome["prompt_tokens"] - 1


def inventory(first, last):
    return "".join(f"Shelf {i} holds {i * 7 % 90} jars of plum jam.\n" for i in range(first, last))


def tool_loop(earlier_messages, results_as_user):
    """Return the requests of a loop of ten tool calls, and the request after it, which lacks the calls' reasoning."""
    n_calls = 10

    def after(count, keeps_reasoning):
        messages = [message("system", inventory(0, 40)), *earlier_messages, message("user", inventory(100, 150))]
        for i in range(count):
            reasoning = f"<think>{inventory(i, i + 5)}</think>" if keeps_reasoning else ""
            messages.append(message("assistant", f"{reasoning}count({i})"))
            result = inventory(200 + 30 * i, 230 + 30 * i)
            if results_as_user:
                messages.append(message("user", f"<tool_response>\n{result}</tool_response>"))
            else:
                messages.append(message("tool", result))
        return messages

    loop = [after(count, keeps_reasoning=True) for count in range(n_calls + 1)]
    return loop, [*after(n_calls, keeps_reasoning=False), message("user", "And the figs?")]


@pytest.mark.parametrize("family", ["gemma3", "lfm2"])
def test_a_tool_loop_reuses_no_less_than_without_the_cache(tiny, family):
    loop, next_question = tool_loop([], results_as_user=False)

    def reused_by_each_request(kvseq):
        with serving(tiny(family), "-c", 8192, "-np", 1, kvseq=kvseq) as server:
            return np.array([server.chat(messages)["cache_n"] for messages in [*loop, next_question]])

    plain = reused_by_each_request(kvseq=False)
    cached = reused_by_each_request(kvseq=True)
    assert plain[-1] > 1380  # llama-server's own checkpoints reach the user's first message
    assert (cached >= plain).all(), (cached, plain)


@pytest.mark.parametrize(
    ("family", "n_earlier_turns", "results_as_user", "first_request"),
    [("lfm2", 0, False, 0), ("gemma3", 3, True, 0), ("lfm2", 3, False, 10)],
)
def test_after_a_restart_a_tool_loop_is_reused_to_the_users_last_message(
    tiny, family, n_earlier_turns, results_as_user, first_request
):
    earlier = [message(role, f"The user asks {inventory(0, 3)}") for role in ["user", "assistant"] * n_earlier_turns]
    loop, next_question = tool_loop(earlier, results_as_user)
    with serving(tiny(family), "-c", 8192) as server:
        for messages in loop[first_request:]:
            server.chat(messages)
        end_of_users_message = len(server.tokenize(render(server, loop[0]).removesuffix(GENERATION_PROMPT)))
    with serving(tiny(family), "-c", 8192) as server:
        assert server.chat(next_question)["cache_n"] >= end_of_users_message
