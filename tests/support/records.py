"""Reads and rewrites the record files of a store, as docs/format.md describes them."""

import struct

import xxhash

from support.readers import ByteReader

_ID_BYTES = 16
_CHECKSUM_BYTES = 8
_PREAMBLE = struct.Struct("<4sII8s")  # the magic, the version, and the header's size and checksum

KIND_OFFSET = _PREAMBLE.size


class Record:
    """A test may change `version` and `payload`, and then `write` the record back."""

    ROOT = 0
    CHUNK = 1
    CHECKPOINT = 2
    CONVERSATION = 4

    # These are chunks too. A record's `stored_kind` tells them apart.
    RAW = 5
    INDEPENDENT = 6

    def __init__(self, path):
        self.path = path
        content = path.read_bytes()
        _, self.version, _, _ = _PREAMBLE.unpack_from(content)
        header = ByteReader(content[_PREAMBLE.size :])
        self.stored_kind = header.u8()
        self.kind = self.CHUNK if self.stored_kind in (self.RAW, self.INDEPENDENT) else self.stored_kind
        header.u8()  # the level
        self.id = header.take(_ID_BYTES)
        self.parent = header.take(_ID_BYTES)
        header.take(2 * _ID_BYTES)  # the profile and the delta reference
        self.begin = header.var()
        header.var()  # the raw bytes
        self.tokens = header.tokens()
        self._unchanging_fields = header.data[: header.position]
        header.var()  # the payload's size
        header.take(_CHECKSUM_BYTES)
        self.payload = header.remainder()

    def write(self):
        """Write the record with the right sizes and checksums, so that only decoding can find fault with it."""
        header = self._unchanging_fields + _var(len(self.payload)) + _checksum(self.payload)
        preamble = _PREAMBLE.pack(b"KVSR", self.version, len(header), _checksum(header))
        self.path.write_bytes(preamble + header + self.payload)


def stored(store, kind=Record.CHUNK):
    """Return a cache folder's records of one kind, by position."""
    records = [Record(path) for path in store.glob("store/**/*.rec")]
    return sorted((record for record in records if record.kind == kind), key=lambda record: record.begin)


def _checksum(content):
    return xxhash.xxh3_64_intdigest(content).to_bytes(_CHECKSUM_BYTES, "little")


def _var(number):
    if number < 128:
        return bytes([number])
    return bytes([number % 128 + 128]) + _var(number // 128)
