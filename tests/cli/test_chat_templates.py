"""`kvseq chat` renders each chat template that the pinned llama.cpp ships, as the tokens that it stores show."""

import json
import re

import pytest
import tiny_models
from support.command import LOSSLESS, USAGE_ERROR, kvseq, refusal
from support.records import stored
from support.templates import every_template, shipped_file

DEEPSEEK = "deepseek-ai-DeepSeek-V4"
GEMMA_2 = "google-gemma-2-2b-it"
GPT_OSS = "openai-gpt-oss-120b"
QWEN_3 = "Qwen-Qwen3-0.6B"
TRANSLATE_GEMMA = "google-translategemma-4b-it"
ALWAYS_TRIED = {GEMMA_2, GPT_OSS, QWEN_3, TRANSLATE_GEMMA, "IFM-K2-Horizon", "fireworks-ai-llama-3-firefunction-v2"}

# The markup of gpt-oss.
ANALYSIS = "<|channel|>analysis<|message|>"
FINAL = "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"


def shipped(name):
    return shipped_file(name).read_text(encoding="utf-8")


def stored_prompt(store, n_tokens):
    """Spell the stored prompt that has so many tokens, with [BOS] and [EOS] for the control tokens."""
    chunks = {chunk.id: chunk for chunk in stored(store)}

    def tokens_through(chunk):
        if chunk.parent not in chunks:
            return chunk.tokens
        return tokens_through(chunks[chunk.parent])[: chunk.begin] + chunk.tokens

    (last,) = (chunk for chunk in chunks.values() if chunk.begin + len(chunk.tokens) == n_tokens)
    spellings = [b"[UNK]", b"[BOS]", b"[EOS]", *(bytes([byte]) for byte in range(256))]
    return b"".join(spellings[token] for token in tokens_through(last)).decode().replace("▁", " ")


@pytest.fixture
def chat(tmp_path, store):
    """chat(template, *lines) talks to a model that always gives the same reply, and returns the last turn's prompt."""

    def converse(template, *lines, reply="Indeed.", flags=()):
        model = tmp_path / "model.gguf"
        if not model.exists():
            tiny_models.tiny(model, "llama", template=template, reply=reply)
        words = "chat", "-m", model, "-n", 1, "--temp", 0, "-t", 1, *LOSSLESS, *flags
        done = kvseq(*words, stdin="\n".join(lines).encode())
        assert done.stdout == f"{reply}\n" * len(lines)
        prompt_lengths = re.findall(r"of (\d+) tokens reused", done.stderr)
        return stored_prompt(store, int(prompt_lengths[-1]))

    return converse


def kwargs(**variables):
    return "--chat-template-kwargs", json.dumps(variables)


@pytest.mark.parametrize("system", ["", "Be </s> brief."], ids=["plain", "sys"])
@pytest.mark.parametrize("name", every_template(ALWAYS_TRIED))
def test_three_turns(chat, name, system):
    lines = "First </s> one", "Second </s> one", "Third </s> one"
    flags = []
    reply = "Indeed."
    if name == TRANSLATE_GEMMA:
        flags += kwargs(source_lang_code="de", target_lang_code="fr")
    if system:
        flags += ["-sys", system]
        reply = "Hmm.</think>Indeed."
    prompt = chat(shipped(name), *lines, reply=reply, flags=flags)
    assert system in prompt
    assert re.search(".*Indeed.*".join(lines), prompt, re.DOTALL)


@pytest.mark.parametrize("message", ["a</s>b<s>", "a</\ufdd0s>b<s>"])
def test_a_message_stays_text_through_a_filter(chat, message):
    template = "{{ [messages[0].content, eos_token] | join('-') }}"
    assert chat(template, message) == "[BOS]a</s>b<s>-[EOS]"


def test_a_system_prompt_joins_the_first_message_if_the_template_refuses_it(chat):
    assert chat(shipped(GEMMA_2), "Hi", flags=["-sys", "Be brief."]) == (
        "[BOS]<start_of_turn>user\nBe brief.\nHi<end_of_turn>\n<start_of_turn>model\n"
    )


def test_a_system_prompt_joins_the_first_message_if_the_template_drops_it(chat):
    template = "{% for m in messages if m.role != 'system' %}({{ m.content }}){% endfor %}"
    assert chat(template, "Hi", flags=["-sys", "Be brief."]) == "[BOS](Be brief.\nHi)"


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        (f"{ANALYSIS}Hmm.{NEXT}{FINAL}Yes.", "Yes."),
        (f"{FINAL}Yes.", "Yes."),
        (f"{ANALYSIS}Hmm.{NEXT}{ANALYSIS}Hmm.{NEXT}{FINAL}Yes.", "Yes."),
        (f"<|channel|>commentary<|message|>Hmm.{NEXT}{FINAL}Yes.", "Yes."),
        (f"{ANALYSIS}Hmm, cut sho", ""),
    ],
)
def test_only_the_final_channel_of_a_reply_is_its_content(chat, reply, answer):
    assert chat(shipped(GPT_OSS), "One", "Two", reply=reply).endswith(
        f"One{NEXT}{FINAL}{answer}<|end|><|start|>user<|message|>Two{NEXT}"
    )


def test_a_resumed_reply_is_split_too(chat):
    options = {"reply": f"{ANALYSIS}Hmm.{NEXT}{FINAL}Yes.", "flags": ["--name", "trip"]}
    chat(shipped(GPT_OSS), "One", **options)
    assert f"One{NEXT}{FINAL}Yes.<|end|>" in chat(shipped(GPT_OSS), "Two", **options)


@pytest.mark.parametrize(
    ("flags", "turn"), [((), "<think>Hmm.</think>Yes."), (kwargs(preserve_reasoning=False), "</think>Yes.")]
)
def test_reasoning_that_the_generation_prompt_opened(chat, flags, turn):
    prompt = chat(shipped(DEEPSEEK), "One", "Two", reply="Hmm.</think>Yes.", flags=flags)
    assert re.search(f"One<.Assistant.>{turn}", prompt)


@pytest.mark.parametrize(
    ("flags", "thinks"),
    [
        ((), True),
        (("-rea", "auto"), True),
        (("-rea", "on"), True),
        (("--reasoning", "off"), False),
        (kwargs(enable_thinking=False), False),
        (("-rea", "on", *kwargs(enable_thinking=False)), True),
    ],
)
def test_enable_thinking(chat, flags, thinks):
    assert chat("{{ messages[0].content }} {{ enable_thinking }}", "Hi", flags=flags) == f"[BOS]Hi {thinks}"


def test_kwargs_are_variables_and_stay_text(chat):
    template = "{{ messages[0].content }} {{ a.b[1] }} {{ c }} {{ reasoning_strength }}{{ eos_token }}"
    flags = kwargs(a={"b": [1, 2]}, c="</s>", reasoning_effort="low", messages=[])
    assert chat(template, "Hi", flags=flags) == "[BOS]Hi 2 </s> low[EOS]"


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (("-rea", "maybe"), "takes on, off or auto, not 'maybe'"),
        (("--chat-template-kwargs", "{a: 1}"), "takes a JSON object"),
        (("--chat-template-kwargs", "[]"), "takes a JSON object"),
        (("--chat-template-kwargs", '{"a":' + "[" * 50000 + "]" * 50000 + "}"), "nested too deeply"),
        (kwargs(enable_thinking="false"), "true or false"),
    ],
)
def test_bad_values_are_refused(small, flags, complaint):
    assert complaint in refusal("chat", "-m", small(), *flags, status=USAGE_ERROR)
