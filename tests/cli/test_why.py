"""`kvseq cache why` names the part of a request that differs, the kind of change, and what would help."""

import pytest
from llama_server import serving
from support.chats import rows, tool, tool_exchange, warm, why, why_in_words
from support.command import report, run
from support.marks import in_full
from support.server import message
from support.templates import shipped_file

REPLAY = "--level", "replay"


def turns(first, last):
    """Return questions and their answers."""
    messages = []
    for turn in range(first, last):
        messages += [message("user", f"List part {turn}."), message("assistant", rows(100 + 5 * turn, 105 + 5 * turn))]
    return messages


def chat(system, *messages):
    return {"messages": [message("system", system), *messages, message("user", "And now?")]}


def agent(system="Keep the pantry in order.", question="Any jam?", shelf=3, result="21", tools=None, ending="Thanks."):
    messages = [message("system", system), message("user", question), *tool_exchange(shelf, result)]
    messages += [message("assistant", "Yes."), message("user", ending)]
    return {"messages": messages, "tools": tools or [tool("count"), tool("restock"), tool("taste")]}


@pytest.mark.parametrize(
    "template",
    ["Qwen-Qwen3-0.6B", *in_full("meta-llama-Llama-3.1-8B-Instruct", "mistralai-Mistral-Nemo-Instruct-2407")],
)
def test_the_message_or_tool_that_differs_is_named(small, template):
    flags = *REPLAY, "--chat-template-file", shipped_file(template)
    warm(small(), agent(), *flags)

    def part(request):
        fork = why(small(), request, *flags)["fork"]
        return *(fork.get("message") or fork["tool"]).values(), fork["place"]

    assert part(agent(system="Keep the cellar in order.")) == (0, "system", "in")
    assert part(agent(question="Any")) == (1, "user", "in")
    assert part(agent(shelf=4)) == (2, "assistant", "in")
    assert part(agent(result="31")) == (3, "tool", "in")
    assert part(agent(ending="Thanks. Bye.")) == (5, "user", "in")
    assert part(agent(tools=[tool("count"), tool("restock", "Buys jam."), tool("taste")])) == (1, "restock", "in")
    assert part(agent(tools=[tool("count"), tool("taste"), tool("restock")])) == (1, "taste", "in")
    assert "in message 3 (tool)" in why_in_words(small(), agent(result="31"), *flags)
    assert "in tool 0 (weigh)" in why_in_words(small(), agent(tools=[tool("weigh")]), *flags)


def test_a_difference_in_the_templates_own_text_is_told_apart(tiny):
    flags = *REPLAY, "--chat-template-file", shipped_file("meta-llama-Llama-3.1-8B-Instruct")
    warm(tiny(), chat(rows(0, 5)) | {"chat_template_kwargs": {"date_string": "3 May"}}, *flags)
    shown = why_in_words(tiny(), chat(rows(0, 5)) | {"chat_template_kwargs": {"date_string": "4 May"}}, *flags)
    assert "before message 0 (system), counting from 0, in text that the chat template adds" in shown


def test_another_role_is_blamed_on_its_own_message(tiny):
    warm(tiny(), chat("Be brief.", message("user", "Hi")), *REPLAY)
    fork = why(tiny(), chat("Be brief.", message("assistant", "Hi")), *REPLAY)["fork"]
    assert fork["message"] == {"index": 1, "role": "assistant"}


@pytest.mark.parametrize(
    ("family", "stamps"),
    [("llama", ["3fa9c1", "b07e22", "3f0d5e", "91c4aa"]), ("lfm2", ["09:58:07", "10:01:44", "10:02:10", "10:02:31"])],
)
def test_a_place_that_keeps_changing_is_pointed_out(tiny, family, stamps):
    model = tiny(family)
    requests = [chat(f"Build {stamp}\n{rows(0, 20)}", *turns(0, turn)) for turn, stamp in enumerate(stamps)]
    warm(model, requests[0])
    assert why(model, requests[1])["change"]["kind"] == "replaced"

    for request in requests[1:3]:
        warm(model, request)
    found = why(model, requests[3])
    assert found["fork"]["message"] == {"index": 0, "role": "system"}
    assert (found["change"]["kind"], found["change"]["stored_versions"]) == ("keeps_changing", 3)
    assert found["change"]["tokens_stored_after"] > 400
    shown = why_in_words(model, requests[3])
    assert "keeps changing" in shown
    assert "to the end of the prompt" in shown
    assert ("reuse_edits" in shown) == (family == "llama")  # A model with checkpoints cannot reuse edits.


def test_new_questions_after_one_system_prompt_are_no_fault(tiny):
    for question in ("Where is the jam?", "Who made it?", "Is it sweet?"):
        warm(tiny(), {"messages": [message("system", rows(0, 20)), message("user", question)]}, *REPLAY)
    found = why(tiny(), {"messages": [message("system", rows(0, 20)), message("user", "May I?")]}, *REPLAY)
    assert found["fork"]["message"] == {"index": 1, "role": "user"}
    assert "change" not in found


def test_dropped_messages_are_recognized(tiny):
    for first in (0, 1):
        warm(tiny(), chat(rows(0, 20), *turns(first, first + 8)), *REPLAY)
    found = why(tiny(), chat(rows(0, 20), *turns(3, 10)), *REPLAY)
    assert found["fork"]["message"] == {"index": 1, "role": "user"}
    assert found["change"]["kind"] == "dropped_messages"
    assert found["change"]["summary"].startswith("4 messages were dropped")
    assert "reuse_edits" in found["change"]["advice"]


def test_notes_that_move_are_recognized(tiny):
    def with_notes(*starts):
        return chat("\n".join(rows(start, start + 10) for start in starts), *turns(0, 4))

    warm(tiny(), with_notes(20, 40), *REPLAY)
    for notes, kind in {(40, 20): "reordered", (60, 20, 40): "inserted", (40,): "removed"}.items():
        found = why(tiny(), with_notes(*notes), *REPLAY)
        assert (found["change"]["kind"], found["fork"]["message"]["index"]) == (kind, 0)
        assert found["change"]["tokens_stored_after"] > 400


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_request_that_missed_is_explained_once_it_is_stored(tiny, family):
    requests = [chat(f"Build {stamp}\n{rows(0, 20)}") for stamp in ("3fa9c1", "b07e22", "91c4aa")]
    for request in requests:
        warm(tiny(family), request)
    assert "earlier_miss" not in why(tiny(family), requests[0])

    found = why(tiny(family), requests[2])
    assert found["reason"] == "hit"
    assert found["earlier_miss"]["fork"]["message"] == {"index": 0, "role": "system"}
    assert found["earlier_miss"]["change"]["kind"] == "keeps_changing"
    assert "It missed when it was sent" in why_in_words(tiny(family), requests[2])


def test_approximate_kv_is_no_part_of_the_answer(tiny):
    first, second = (f"Build {stamp}\n{rows(0, 40)}" for stamp in ("3fa9c1", "b07e22"))
    run(tiny(), first)
    assert run(tiny(), second + rows(40, 60), "--reuse-edits")["cached_tokens"] > 400
    found = report("cache", "why", "-m", tiny(), "-p", second + rows(40, 60))
    assert (found["reason"], found["change"]["kind"]) == ("diverges", "replaced")
    assert found["stored_tokens"] < 16


def test_an_answer_in_other_tokens_is_no_difference(tiny):
    question = message("user", "What do preserves need?")
    answer = "Preserves need a cool dark cellar."
    with serving(tiny(), "-t", 1) as server:
        one_for_each_letter = " ".join(f"<[{server.tokenize(letter)[0]}]>" for letter in answer)
        assert server.chat([question], n=100, grammar=f"root ::= {one_for_each_letter}")["text"] == answer
    found = why(tiny(), {"messages": [question, message("assistant", answer), message("user", "Why?")]})
    assert found["reason"] == "continues"
    assert found["fork"]["prompt"].startswith("<|im_end|>")
    assert found["fork"]["message"] == {"index": 1, "role": "assistant"}
