"""An answer that comes back as text matches the tokens that were generated, where the route takes tokens."""

import pytest
from llama_server import proxying
from support.marks import in_full
from support.server import message, post
from support.stock import ask, require_flag, rows

ANSWER = "Preserves" + " need a cool dark cellar." * 20
QUESTION = "\nAnd why is that?"


def in_other_tokens(server):
    """Return a grammar for the answer, whose first word it spells in one token for each letter."""
    tokens = [token for letter in ANSWER[:9] for token in server.tokenize(letter)] + server.tokenize(ANSWER[9:])
    return "root ::= " + " ".join(f"<[{token}]>" for token in tokens), len(tokens)


@pytest.mark.parametrize("family", ["llama", *in_full("lfm2")])
def test_an_answer_in_other_tokens_is_reused(usual, tiny, family):
    require_flag(usual, "--cache-idle-slots")  # Grammars could name tokens by then.
    prompt = rows(0, 10) + "\n"
    turns = [prompt + ANSWER + QUESTION * n_questions for n_questions in (1, 2, 3)]
    with proxying(usual, tiny(family), "-t", 1) as server:
        grammar, n_answer = in_other_tokens(server)
        n_allowed = len(server.tokenize(QUESTION)) + 8
        assert (
            post(server, "/completion", {"prompt": prompt, "grammar": grammar, "n_predict": n_answer})["content"]
            == ANSWER
        )
        assert max(ask(server, turn)["prompt_n"] for turn in turns[:2]) <= n_allowed
    with proxying(usual, tiny(family), "-t", 1) as server:
        assert server.complete(turns[2])["prompt_n"] <= n_allowed
        if family == "llama":
            changed = turns[0].replace(" dark", " damp", 11).replace(" damp", " dark", 10)
            assert 55 <= ask(server, changed)["prompt_n"] <= 60 + n_allowed
            assert ask(server, server.tokenize(turns[0]))["prompt_n"] > 100  # Tokens are taken as given.


@pytest.mark.full
def test_a_chat_reuses_such_an_answer_only_approximately(usual, tiny):
    """The server takes no tokens on that route, so the answer's KV must move to the positions of its own."""
    chat = [message("user", rows(0, 10))]
    with proxying(usual, tiny(), "-t", 1, "--reuse-edits") as server:
        grammar, n_answer = in_other_tokens(server)
        assert server.chat(chat, n_answer, grammar=grammar)["text"] == ANSWER
        chat += [message("assistant", ANSWER), message("user", QUESTION)]
        assert server.chat(chat)["prompt_n"] < 100
        assert server.chat(chat, reuse_edits=False)["prompt_n"] > 150
