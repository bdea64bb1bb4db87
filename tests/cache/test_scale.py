"""Work that must not grow with the store. It is counted in files opened and rows written, and timed in bench/."""

import contextlib
import json
import sqlite3

import pytest
from support import letters, load, python, report

import pykvseq

CHAT = """
import os, sys, pykvseq
from disk import Disk
from support import load
disk, llm, tokens, counts = Disk(os.environ["RULE"]), load(sys.argv[1], n_ctx=2048), [], []
cache = pykvseq.attach(llm, level="lossless")
for turn in range(100):
    tokens += [3 + turn] * 16
    with disk.opened(".rec") as opened:
        next(llm.generate(tokens))
        cache.flush()
    counts.append(len(opened))
print(counts)
"""


def test_a_turn_opens_no_more_files_for_the_turns_before_it(small, disk):
    counts = json.loads(python(CHAT, small()).stdout)
    assert 0 < max(counts[80:]) <= max(counts[20:40])


@pytest.mark.parametrize(("family", "n_rows"), [("llama", 2), ("lfm2", 3)])  # the old end, the new, and a checkpoint
def test_a_turn_rewrites_no_more_rows_for_the_turns_before_it(small, store, family, n_rows):
    def rows():
        with contextlib.closing(sqlite3.connect(store / "store" / "kvseq.index")) as index:
            return set(index.execute("SELECT id, heat, last_used FROM records"))

    llm, tokens, counts = load(small(family)), [], []
    with pykvseq.attach(llm) as cache:
        for turn in range(30):
            tokens += [3 + turn] * 16
            before = rows()
            next(llm.generate(tokens))
            cache.flush()
            counts.append(len(rows() - before))
    assert sorted(counts[20:])[-2] == n_rows  # all but a turn with which a new hour starts


def test_listing_asks_the_index_no_more_for_more_entries(small, disk):
    llm, counts = load(small()), []
    with pykvseq.attach(llm) as cache:
        for first, last in [(0, 5), (5, 50)]:
            for number in range(first, last):
                next(llm.generate([*llm.tokenize(letters(12).encode()), 3 + number, 3]))
                cache.flush()
            with disk.opened("kvseq.index") as opened:
                entries = report("cache", "list")["entries"]
            counts.append(len(opened))
    assert (len(entries), round(sum(entry["probability"] for entry in entries), 6)) == (50, 1)
    assert 0 < counts[1] <= counts[0] + 3  # a model's digest may be remembered meanwhile
