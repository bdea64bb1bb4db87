"""Reads and rewrites the records of a store."""

import reference
import xxhash


def contents(store):
    """The records, pins and profiles."""
    return {path: path.read_bytes() for path in store.rglob("*") if path.suffix in (".rec", ".pin", ".gguf")}


def _var(number):
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + _var(number // 128)


class Record:
    """As docs/format.md describes it."""

    ROOT, CHUNK, CHECKPOINT, CONVERSATION = 0, 1, 2, 4

    def __init__(self, path):
        self.path, content = path, path.read_bytes()
        self.version = int.from_bytes(content[4:8], "little")
        header = reference.Bytes(content[20:])
        self.kind = header.take(66)[0]
        self.begin, _, self.tokens = header.var(), header.var(), header.tokens()
        self._fields = content[20 : 20 + header.at]
        header.var(), header.take(8)
        self.payload = header.rest()

    def write(self):
        """With the right length and checksums."""

        def checksum(content):
            return xxhash.xxh3_64_intdigest(content).to_bytes(8, "little")

        header = self._fields + _var(len(self.payload)) + checksum(self.payload)
        numbers = self.version.to_bytes(4, "little") + len(header).to_bytes(4, "little")
        self.path.write_bytes(b"KVSR" + numbers + checksum(header) + header + self.payload)


def stored(store, kind=Record.CHUNK):
    """The records of that kind, by position."""
    found = (Record(path) for path in store.glob("store/*.rec"))
    return sorted((record for record in found if record.kind == kind), key=lambda record: record.begin)
