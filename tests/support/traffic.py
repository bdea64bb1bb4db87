"""Chats as real clients send them: with a header that changes, a window that slides, or notes that are retrieved."""

from support.server import message
from support.stock import rows

INSTRUCTIONS = (
    "You keep the pantry of a large kitchen. Answer from the list below, in one short sentence, and never make up a"
    " shelf that the list lacks. If two lines disagree, trust the later one, and say that you did so."
)
# An answer whose first word is in three tokens, where SmolLM2's tokenizer gives it two.
ODD_PIECES = ["P", "res", "erves"]
ODD_REST = " need a cool dark cellar." * 20


def turn(number, n_rows):
    first = 1000 + 20 * number
    return [message("user", f"What is in aisle {number}?"), message("assistant", rows(first, first + n_rows))]


def turns(first, last, n_rows):
    return [each for number in range(first, last) for each in turn(number, n_rows)]


def with_header(build, n_turns, instructions=INSTRUCTIONS):
    system = message("system", f"Build {build}\n{instructions}\n{rows(0, 20)}")
    return [system, *turns(0, n_turns, 3), message("user", f"What is in aisle {n_turns}?")]


def sliding(first, last, n_rows=10):
    return [message("system", rows(0, 20)), *turns(first, last, n_rows), message("user", f"What is in aisle {last}?")]


def with_notes(notes, n_turns=6):
    system = "Use these notes.\n" + "".join(f"Note:\n{rows(100 * note, 100 * note + 10)}\n" for note in notes)
    return [message("system", system), *turns(0, n_turns, 10), message("user", f"What is in aisle {n_turns}?")]


def odd_answer(tokenize):
    """Return the tokens of an answer that `tokenize` would cut otherwise, and a grammar that forces them."""
    tokens = [token for piece in [*ODD_PIECES, ODD_REST] for token in tokenize(piece)]
    assert tokens != tokenize("".join(ODD_PIECES) + ODD_REST)
    return tokens, "root ::= " + " ".join(f"<[{token}]>" for token in tokens)
