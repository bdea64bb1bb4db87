"""Readers for the notation at the top of docs/format.md."""

import numpy as np


class ByteReader:
    def __init__(self, data):
        self.data = bytes(data)
        self.position = 0

    def at_end(self):
        return self.position == len(self.data)

    def take(self, count):
        begin = self.position
        self.position += count
        assert self.position <= len(self.data)
        return self.data[begin : self.position]

    def remainder(self):
        return self.take(len(self.data) - self.position)

    def u8(self):
        return self.take(1)[0]

    def var(self):
        byte = self.u8()
        if byte < 128:
            return byte
        return byte - 128 + (self.var() << 7)

    def block(self):
        return self.take(self.var())

    def array(self, dtype, count):
        return np.frombuffer(self.take(count * np.dtype(dtype).itemsize), dtype)

    def tokens(self):
        count = self.var()
        width = self.var()
        bits = BitReader(self.take((count * width + 7) // 8))
        return [bits.take(width) for _ in range(count)]


class BitReader:
    def __init__(self, data):
        padding = "0" * 64  # a peek may look past the end
        self.digits = "".join(f"{byte:08b}" for byte in data) + padding
        self.position = 0

    def peek(self, count):
        return int("0" + self.digits[self.position : self.position + count], 2)

    def take(self, count):
        value = self.peek(count)
        self.position += count
        return value

    def eg(self, k):
        n_zeros = self.digits.index("1", self.position) - self.position
        return self.take(2 * n_zeros + k + 1) - 2**k

    def seg(self, k):
        value = self.eg(k)
        if value % 2 == 1:
            return -(value + 1) // 2
        return value // 2

    def with_sign(self, magnitude):
        """Read a sign bit, and apply it."""
        return -magnitude if self.take(1) == 1 else magnitude
