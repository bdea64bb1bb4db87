"""What the dashboard's server finds in the store, for the page to show."""

import random
import shutil

import pytest
from support.marks import case_in_full

import pykvseq

JAM = "".join(f"Shelf {number} holds {number * 7} jars of plum jam.\n" for number in range(30))
TEA = "".join(f"We brew pot {number} for ninety seconds; " for number in range(10))


def compared(server, number=-1):
    """Return the comparison for one of the logged requests."""
    request = pykvseq.Store().log()["requests"][number]
    assert request["reason"] == "differs"
    return server.get(f"misses/{request['branch']}")


def marked(runs):
    return [text for text, differs in runs if differs]


def test_a_miss_is_compared_with_the_earlier_prompt_that_is_most_like_it(dashboard, send):
    send(f"Today is Monday. {JAM}", f"Today is Tuesday. {TEA}", f"Today is Friday! {JAM}", f"Today is Sunday! {JAM}")
    server = dashboard()
    comparison = compared(server, -2)
    assert comparison["before"] == "Today is"
    assert (marked(comparison["stored"]), marked(comparison["prompt"])) == (["Monday."], ["Friday!"])
    assert comparison["alternatives"] == 2
    assert comparison["agrees_later"]
    assert not compared(server, 1)["agrees_later"]


def test_texts_that_part_within_a_character_or_near_the_end_of_a_chunk_are_whole(dashboard, send, vocabulary):
    start = vocabulary.detokenize(vocabulary.tokenize(JAM.encode())[:250]).decode()
    send(f"{start} 🍎 {TEA}", f"{start} 🍐 {TEA}")
    comparison = compared(dashboard())
    assert f"{start} ".endswith(comparison["before"])
    assert (marked(comparison["stored"]), marked(comparison["prompt"])) == (["🍎"], ["🍐"])
    assert "pot 5" in "".join(text for text, _ in comparison["stored"])


def test_the_same_text_in_other_tokens_is_called_that(dashboard, send, vocabulary):
    whole = vocabulary.tokenize(f"Today is Monday. {TEA}".encode())
    split = [*vocabulary.tokenize(b"Today is Mon"), *vocabulary.tokenize(f"day. {TEA}".encode())]
    send(whole, split)
    comparison = compared(dashboard())
    assert comparison["is_same_text"]
    assert "".join(marked(comparison["prompt"])) == ""


def test_it_says_what_has_gone(dashboard, send, tiny, tmp_path):
    model = shutil.copy(tiny(), tmp_path / "model.gguf")
    send(f"Today is Monday. {TEA}", f"Today is Friday. {TEA}", model=model)
    model.unlink()
    assert compared(dashboard()) == {"missing": "model"}

    server = dashboard("-m", tiny())
    assert marked(compared(server)["prompt"]) == ["Friday"]
    friday, monday = pykvseq.Store().list()["entries"]
    pykvseq.Store().remove(monday["id"])
    assert compared(server)["stored"] is None
    assert compared(server)["prompt"] is not None
    pykvseq.Store().remove(friday["id"])
    assert compared(server) == {"missing": "prefix"}


def test_stored_text_is_what_llama_cpp_makes_of_its_tokens(dashboard, send, vocabulary):
    text = "".join(map(chr, range(1, 0x180))) + "<|im_end|>日本語🍐"
    send(text)
    (entry,) = pykvseq.Store().list()["entries"]
    expected = vocabulary.detokenize(vocabulary.tokenize(text.encode(), special=True), special=True)
    assert dashboard().get(f"entries/{entry['id']}")["text"] == expected.decode()


@pytest.mark.parametrize(
    ("family", "n_prompts"), [("llama", 40), case_in_full("lfm2", 15), case_in_full("llama", 3000)]
)
def test_each_page_of_entries_has_its_own_picture(dashboard, send, tiny, vocabulary, family, n_prompts):
    choose = random.Random(1).choice
    prompts = [f"{JAM[: choose([30, 300, 900])]} {choose('ABC')} {number}." for number in range(n_prompts)]
    send(*prompts, model=tiny(family))
    server = dashboard()

    seen = []
    while len(seen) < n_prompts:
        overview = server.get("overview", entry_page=len(seen) // 12)
        entries = overview["entries"]["items"]
        (picture,) = overview["pictures"]
        assert picture["rows"] == len(entries) == min(12, n_prompts - len(seen))
        tokens_by_row = []
        for leaf in (block for block in picture["blocks"] if block["is_leaf"]):
            blocks = [block for block in picture["blocks"] if 0 <= leaf["row"] - block["row"] < block["rows"]]
            assert [block["begin"] for block in blocks] == [0] + [block["end"] for block in blocks[:-1]]
            if len(seen) < 24:
                tokens_by_row.append(vocabulary.tokenize(server.get(f"entries/{leaf['entry']}")["text"].encode()))
                assert leaf["end"] == len(tokens_by_row[-1])
        for block in picture["blocks"] if tokens_by_row else []:  # A block has all the rows that share its tokens.
            prefix = tokens_by_row[block["row"]][: block["begin"] + 1]
            sharing = [tokens[: block["end"]] for tokens in tokens_by_row if tokens[: len(prefix)] == prefix]
            assert sharing == [sharing[0]] * block["rows"]
        seen += [entry["id"] for entry in entries]
    assert sorted(seen) == sorted(entry["id"] for entry in pykvseq.Store().list()["entries"])

    assert server.get("overview", search=" 13.")["entries"]["total"] >= 1
    assert server.get("overview", search="marmalade")["entries"] == {"items": [], "page": 0, "first": 0, "total": 0}
    lengths = [entry["tokens"] for entry in server.get("overview", order="tokens")["entries"]["items"]]
    assert lengths[0] == max(len(vocabulary.tokenize(prompt.encode())) for prompt in prompts)
