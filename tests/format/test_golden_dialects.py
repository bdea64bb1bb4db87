"""A .kvsq file of version 2 gives back its state in the dialect of the build that saved it."""

import json
import struct

import pytest
import xxhash
from format import reference
from support.paths import TESTS

import pykvseq

FOLDER = TESTS / "golden" / "dialects"


@pytest.mark.parametrize(("name", "state_version"), [("1.kvsq", 3), ("2.kvsq", 2), ("3.kvsq", 2)])
def test_files(small, name, state_version):
    packed = (FOLDER / name).read_bytes()
    assert struct.unpack_from("<4sI", packed) == (b"KVSQ", 2)

    state = pykvseq.decompress(packed, small("gemma3"))
    assert struct.unpack_from("<4sI", state) == (b"qsgg", state_version)
    assert xxhash.xxh3_128_hexdigest(state) == json.loads((FOLDER / "expected.json").read_text())[name]
    assert reference.decompress(packed) == state

    again = pykvseq.compress(state, small("gemma3"), "lossless")
    assert pykvseq.decompress(again, small("gemma3")) == state
