"""Work must not grow with the store. These tests count files opened and rows written; bench/ has the times."""

import json

import pytest
from support.command import report
from support.llama import load
from support.processes import python
from support.store import open_index
from support.texts import letters

import pykvseq

FIRST_BYTE_TOKEN = 3  # of a `small` model

COUNTS_RECORDS_OPENED_IN_EACH_TURN = """
import os, sys, pykvseq
from disk import Disk
from support.llama import load

disk = Disk(os.environ["RULE"])
llm = load(sys.argv[1], n_ctx=2048)
cache = pykvseq.attach(llm, level="lossless")
tokens = []
counts = []
for turn in range(100):
    tokens += [3 + turn] * 16
    with disk.opened(".rec") as opened:
        next(llm.generate(tokens))
        cache.flush()
    counts.append(len(opened))
print(counts)
"""


def test_a_turn_opens_no_more_files_for_the_turns_before_it(small, disk):
    counts = json.loads(python(COUNTS_RECORDS_OPENED_IN_EACH_TURN, small()).stdout)
    assert 0 < max(counts[80:]) <= max(counts[20:40])


@pytest.mark.parametrize(("family", "n_rows"), [("llama", 2), ("lfm2", 3)])  # the old end, the new, and a checkpoint
def test_a_turn_rewrites_no_more_rows_for_the_turns_before_it(small, store, family, n_rows):
    def rows():
        with open_index(store) as index:
            return set(index.execute("SELECT id, heat, last_used FROM records"))

    llm = load(small(family))
    tokens = []
    counts = []
    with pykvseq.attach(llm) as cache:
        cache.flush()
        for turn in range(30):
            tokens += [FIRST_BYTE_TOKEN + turn] * 16
            before = rows()
            next(llm.generate(tokens))
            cache.flush()
            counts.append(len(rows() - before))
    second_largest = sorted(counts[20:])[-2]  # a turn with which a new hour starts rewrites more
    assert second_largest == n_rows


def test_listing_asks_the_index_no_more_for_more_entries(small, disk):
    llm = load(small())
    opening = llm.tokenize(letters(12).encode())

    def index_opens_to_list(n_entries):
        with pykvseq.attach(llm) as cache:
            for number in range(n_entries):
                next(llm.generate([*opening, FIRST_BYTE_TOKEN + number, FIRST_BYTE_TOKEN]))
                cache.flush()
        with disk.opened("kvseq.index") as opened:
            entries = report("cache", "list")["entries"]
        assert len(entries) == n_entries
        assert sum(entry["probability"] for entry in entries) == pytest.approx(1)
        return len(opened)

    for_few = index_opens_to_list(5)
    assert 0 < index_opens_to_list(50) <= for_few + 3  # the model's digest may be remembered meanwhile
