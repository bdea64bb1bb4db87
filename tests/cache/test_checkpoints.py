"""Models that cannot rewind, in each front end. Their weights are random, so they are judged by exact logits."""

import contextlib
import os

import gguf
import numpy as np
import pytest
import tiny_models
from disk import locked
from llama_server import serving
from support import kvseq, load, run

import pykvseq

FAMILIES = ["gemma3", "lfm2", "mamba"]
GENERATION_PROMPT = 5


def render(*messages):
    roles = ["system", *["user", "assistant"] * len(messages)]
    parts = (f"<|im_start|>{role}\n{message}<|im_end|>\n" for role, message in zip(roles, messages, strict=False))
    return "".join(parts) + "<|im_start|>assistant\n"


def ask(front_end, model, prompt):
    """Answer after a restart. Return how many of the prompt's tokens were evaluated, and the answer."""
    if front_end == "command":
        outcome = run(model, prompt, "--level", "lossless", n=6)
        return outcome["prompt_tokens"] - outcome["cached_tokens"], outcome["text"]
    if front_end == "server":
        with serving(model, "--kvseq-level", "lossless", "-np", 2) as server:
            outcome = server.complete(prompt, 6)
        return outcome["prompt_n"], outcome["text"]
    with contextlib.closing(load(model)) as llm:
        cache = pykvseq.attach(llm, level="lossless")
        reply = llm(prompt, max_tokens=6, temperature=0)
        return reply["usage"]["prompt_tokens"] - cache.restored_tokens, reply["choices"][0]["text"]


@pytest.mark.parametrize("front_end", ["command", "python", "server"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_conversation_hits_however_it_goes_on(tiny, text, vocabulary, family, front_end):
    model, system = tiny(family), text(150)

    def expect_to_reuse(shared, *messages):
        prompt = render(*messages)
        n_new = len(vocabulary.tokenize(prompt.encode(), special=True)) - len(
            vocabulary.tokenize(shared.encode(), special=True)
        )
        evaluated, answer = ask(front_end, model, prompt)
        assert evaluated <= max(n_new, 1) + GENERATION_PROMPT
        return evaluated, answer

    def upto(*messages):
        return render(*messages).removesuffix("\n<|im_start|>assistant\n")

    chat = [system, text(60, 1000), text(40, 2000), text(50, 3000)]
    _, first = expect_to_reuse("", *chat)
    assert expect_to_reuse(render(*chat), *chat) == (1, first)
    expect_to_reuse(upto(*chat[:3]), *chat[:3], text(50, 4000))  # the last message edited
    expect_to_reuse(upto(*chat), *chat, "An answer without its reasoning.", "Go on.")
    expect_to_reuse(upto(system), system, text(30, 5000))  # a new chat


def test_gpt_oss_has_checkpoints_where_its_messages_end(tmp_path):
    markup = ["<s>", "</s>", "<|start|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"]
    writer = gguf.GGUFWriter(tmp_path / "vocabulary.gguf", "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", *markup, *(f"<0x{byte:02X}>" for byte in range(256))])
    writer.add_token_types([gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 7, *[gguf.TokenType.BYTE] * 256])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    model = tiny_models.tiny(tmp_path / "model.gguf", "gemma3", tmp_path / "vocabulary.gguf")
    system = f"<|start|>system<|message|>{'Be_brief.' * 20}<|end|>"
    n_system = len(load(model).tokenize(system.encode(), special=True))
    prompts = [f"{system}<|start|>user<|message|>{question}<|end|><|start|>assistant" for question in ("Why?", "How?")]
    assert [run(model, prompt)["cached_tokens"] for prompt in prompts] == [0, n_system]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_fork_inside_a_message_hits_the_third_time(tiny, text, family):
    cached = [run(tiny(family), text(200) + ending * 20)["cached_tokens"] for ending in ("☃", " a", " b")]
    assert cached == [0, 0, 200]


@pytest.mark.parametrize("family", ["gemma3", "lfm2"])
def test_front_ends_share_checkpoints_whatever_their_layout(tiny, text, family):
    assert [ask(front_end, tiny(family), text(100))[0] for front_end in ("server", "python", "command")] == [100, 1, 1]
    assert run(tiny(family), text(100), "-fa", "off", "--level", "lossless")["cached_tokens"] == 99


@pytest.mark.parametrize("family", FAMILIES)
def test_a_restored_state_is_never_trimmed_too_far(tiny, text, family):
    def logits_after(llm, count):
        llm.eval([next(llm.generate(llm.tokenize(text(count).encode()), temp=0))])
        return llm.scores[count].copy()

    expected = logits_after(load(tiny(family), logits_all=True), 90)
    run(tiny(family), text(100), "--level", "lossless")
    llm = load(tiny(family), logits_all=True)
    with pykvseq.attach(llm, level="lossless") as cache:
        logits_after(llm, 100)
        assert cache.restored_tokens == 99
        np.testing.assert_allclose(logits_after(llm, 90), expected, atol=0.02)


def test_the_server_does_not_trim_into_a_lost_window(tiny, text):
    flags = "--swa-full", "-np", 1, "--kvseq-level", "lossless"
    with serving(tiny("gemma3"), *flags) as server:
        server.complete(text(100))
    with serving(tiny("gemma3"), *flags) as server:
        assert [server.complete(text(count))["prompt_n"] for count in (100, 92, 80)] == [1, 92, 1]


def test_lossless_never_takes_a_checkpoint_that_followed_a_lossy_restore(tiny, text):
    model = tiny("lfm2")
    run(model, text(100), "--level", "lossless")
    assert run(model, text(60))["cached_tokens"] == 0
    assert run(model, text(60), "--level", "lossless")["cached_tokens"] == 0


class Chat:
    """Turns in tokens, on a Llama, with a count of the checkpoints that reach the disk."""

    def __init__(self, model, system, store, keeps_answers):
        self.llm, self.store, self.keeps_answers = load(model, n_ctx=32768), store, keeps_answers
        self.end = self.llm.tokenize(b"<|im_end|>\n<|im_start|>", special=True)
        self.tokens = self.llm.tokenize(system.encode()) + self.end
        self.written = {}

    def ask(self, question):
        """Return how many of the prompt's tokens were evaluated."""
        self.tokens += question + self.end
        self.llm.evaluated.clear()
        answer = [token for token, _ in zip(self.llm.generate(self.tokens, temp=0), range(8), strict=False)]
        self.tokens += (answer if self.keeps_answers else [question[0] + 300] * 4) + self.end
        self.written |= checkpoint_sizes(self.store)
        return sum(self.llm.evaluated) - (len(answer) - 1)

    def check_wear(self):
        kept = checkpoint_sizes(self.store)
        self.written |= kept
        print(f"wrote {len(self.written)}, {sum(self.written.values())} B; kept {len(kept)}, {sum(kept.values())} B")
        assert len(kept) <= 9 < len(self.written)
        assert sum(self.written.values()) <= 10 * sum(kept.values())


def checkpoint_sizes(store):
    sizes = {}
    for path in store.glob("store/*.rec"):
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:  # a save may be thinning them
            if file.read(21)[20] == 2:  # the kind, in docs/format.md
                sizes[path] = file.seek(0, os.SEEK_END)
    return sizes


EITHER_ANSWERS = pytest.mark.parametrize("keeps_answers", [True, False], ids=["as generated", "reasoning dropped"])
LONG_CHATS = pytest.mark.parametrize(
    ("family", "n_turns"), [("lfm2", 40), *(pytest.param(f, 200, marks=pytest.mark.full) for f in FAMILIES)]
)


@EITHER_ANSWERS
@LONG_CHATS
def test_short_turns_between_restarts_write_few_checkpoints(tiny, text, store, keeps_answers, family, n_turns):
    chat = Chat(tiny(family), text(100), store, keeps_answers)
    for turn in range(n_turns):
        with pykvseq.attach(chat.llm):
            assert chat.ask([100 + turn] * 10) <= 128 + 30
    chat.check_wear()

    with pykvseq.attach(chat.llm) as cache:
        next(chat.llm.generate(chat.tokens[:103] + [7] * 10))
    assert cache.restored_tokens == 101


@EITHER_ANSWERS
@LONG_CHATS
def test_long_turns_in_one_process_write_few_checkpoints(tiny, text, store, keeps_answers, family, n_turns):
    chat = Chat(tiny(family), text(100), store, keeps_answers)
    with pykvseq.attach(chat.llm):
        for turn in range(n_turns):
            chat.ask([100 + turn] * 140)
    chat.check_wear()
    with pykvseq.attach(chat.llm):
        assert chat.ask([7] * 10) <= 128 + 30


@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoint_that_is_not_written_restores_from_memory(tiny, text, store, family):
    chat = Chat(tiny(family), text(100), store, keeps_answers=False)
    with pykvseq.attach(chat.llm, level="lossless") as cache:
        for turn in range(12):
            evaluated = chat.ask([100 + turn] * 10)
            assert turn == 0 or evaluated <= 30
            cache.flush()
        restored = next(chat.llm.generate(chat.tokens, temp=0)), last_logits(chat.llm)
    assert len(chat.written) < 2 * 12  # a turn takes four
    plain = load(tiny(family))
    assert next(plain.generate(chat.tokens, temp=0)) == restored[0]
    np.testing.assert_allclose(restored[1], last_logits(plain), atol=0.02)


def test_tokens_that_wait_to_be_saved_get_no_second_set_of_checkpoints(tiny, text, store):
    """The prefill stops at each checkpoint. One behind the newest would be written, only to be thinned away."""
    llm = load(tiny("lfm2"))
    opening = llm.tokenize(render(text(100), text(100, 1000)).encode(), special=True)

    def batches(tokens):
        llm.reset()
        llm.evaluated.clear()
        next(llm.generate(tokens))
        return llm.evaluated

    with pykvseq.attach(llm) as cache:
        batches([7] * 20)
        cache.flush()
        with locked(store):
            assert len(batches(opening)) == 4
            assert batches(opening + [7] * 30) == [len(opening), 29, 1]


def last_logits(llm):
    return np.ctypeslib.as_array(llm._ctx.get_logits_ith(-1), (llm.n_vocab(),)).copy()


def test_warm_writes_its_checkpoint_however_near_the_one_before(tiny):
    prompts = [render(*(f"Message {i}." for i in range(count))) for count in range(2, 14, 2)]
    for prompt in prompts:
        kvseq("warm", "-m", tiny("lfm2"), "-p", prompt)
    outcome = run(tiny("lfm2"), prompts[-1])
    assert outcome["cached_tokens"] == outcome["prompt_tokens"] - 1


def rows(first, last):
    return "".join(f"Shelf {i} holds {i * 7 % 90} jars of plum jam.\n" for i in range(first, last))


def tool_loop(earlier, as_user):
    """Return a user's request and ten calls of a tool, and then the next request, without the calls' reasoning."""

    def after(n_calls, thinks):
        messages = [{"role": "system", "content": rows(0, 40)}, *earlier, {"role": "user", "content": rows(100, 150)}]
        for i in range(n_calls):
            reasoning, result = f"<think>{rows(i, i + 5)}</think>" * thinks, rows(200 + 30 * i, 230 + 30 * i)
            messages.append({"role": "assistant", "content": f"{reasoning}count({i})"})
            wrapped = {"role": "user", "content": f"<tool_response>\n{result}</tool_response>"}
            messages.append(wrapped if as_user else {"role": "tool", "content": result})
        return messages

    return [after(i, True) for i in range(11)], [*after(10, False), {"role": "user", "content": "And the figs?"}]


@pytest.mark.parametrize("family", ["gemma3", "lfm2"])
def test_a_tool_loop_reuses_no_less_than_without_the_cache(tiny, family):
    loop, last = tool_loop([], as_user=False)

    def reused(requests, **options):
        with serving(tiny(family), "-c", 8192, "-np", 1, **options) as server:
            return np.array([server.chat(messages)["cache_n"] for messages in requests])

    plain, cached = reused([*loop, last], kvseq=False), reused([*loop, last])
    assert plain[-1] > 1380
    assert (cached >= plain).all(), (cached, plain)


@pytest.mark.parametrize(
    ("family", "n_earlier", "as_user", "first"), [("lfm2", 0, False, 0), ("gemma3", 3, True, 0), ("lfm2", 3, False, 10)]
)
def test_after_a_restart_a_tool_loop_is_reused_to_the_users_last_message(tiny, family, n_earlier, as_user, first):
    earlier = [{"role": role, "content": f"The user asks {rows(0, 3)}"} for role in ["user", "assistant"] * n_earlier]
    loop, last = tool_loop(earlier, as_user)
    with serving(tiny(family), "-c", 8192) as server:
        for messages in loop[first:]:
            server.chat(messages)
        prompt = server.http.post("/apply-template", json={"messages": loop[0]}).json()["prompt"]
        user_end = len(server.tokenize(prompt.removesuffix("\n<|im_start|>assistant\n")))
    with serving(tiny(family), "-c", 8192) as server:
        assert server.chat(last)["cache_n"] >= user_end
