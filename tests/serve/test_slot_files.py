"""The proxy writes slot files for the server to read."""

import stat

import numpy as np

from pykvseq._serve.slot_files import SlotFile


def test_a_second_restore_replaces_the_first_ones_file(tmp_path):
    template = SlotFile(tmp_path / "template", version=2, tokens=np.arange(1), media=None, memory_offset=16, size=17)
    target = tmp_path / "target"
    template.write_alike(target, np.arange(5), memoryview(b"the first state"))
    template.write_alike(target, np.arange(3), memoryview(b"another"))

    written = SlotFile.read(target)
    assert written.tokens.tolist() == [0, 1, 2]
    assert target.read_bytes()[written.memory_offset :] == b"another"
    assert stat.S_IMODE(target.stat().st_mode) == 0o600
