"""A slow, plain decoder of .kvsq files that run no model, written from docs/format.md to check it and the fast one."""

import bisect
import functools
import itertools
import struct
from types import SimpleNamespace

import gguf
import numpy as np
import xxhash

f32 = np.float32


class Bytes:
    def __init__(self, data):
        self.data, self.at = bytes(data), 0

    def take(self, count):
        self.at += count
        assert self.at <= len(self.data)
        return self.data[self.at - count : self.at]

    def rest(self):
        return self.take(len(self.data) - self.at)

    def ended(self):
        return self.at == len(self.data)

    def var(self):
        byte = self.take(1)[0]
        return byte if byte < 128 else byte - 128 + (self.var() << 7)

    def block(self):
        return self.take(self.var())

    def array(self, kind, count):
        return np.frombuffer(self.take(count * np.dtype(kind).itemsize), kind)

    def tokens(self):
        count, width = self.var(), self.var()
        bits = Bits(self.take((count * width + 7) // 8))
        return [bits.take(width) for _ in range(count)]


class Bits:
    def __init__(self, data):
        self.text, self.at = "".join(f"{byte:08b}" for byte in data) + "0" * 64, 0

    def peek(self, count):
        return int("0" + self.text[self.at : self.at + count], 2)

    def take(self, count):
        value = self.peek(count)
        self.at += count
        return value

    def eg(self, k):
        zeros = self.text.index("1", self.at) - self.at
        return self.take(2 * zeros + k + 1) - 2**k

    def seg(self, k):
        value = self.eg(k)
        return -(value + 1) // 2 if value % 2 else value // 2


def rans(source, tables):
    """Return 16 symbols for each table, and the extra bytes."""
    sets, n_extra = source.var(), source.var()
    carried = source.take(max(n_extra - 32 * sets, 0))
    states = source.array("<u4", 16 * sets).tolist()
    words = iter(np.frombuffer(source.rest(), "<u2").tolist())
    groups = []
    for g, starts in enumerate(tables):
        groups.append([])
        for lane in range(g % sets * 16, g % sets * 16 + 16):
            slot = states[lane] % 16384
            symbol = bisect.bisect_right(starts, slot) - 1
            x = (starts[symbol + 1] - starts[symbol]) * (states[lane] >> 14) + slot - starts[symbol]
            states[lane] = x if x >> 16 else x << 16 | next(words)
            groups[-1].append(symbol)
    assert next(words, None) is None
    assert all(x >> 16 == 1 for x in states)
    return groups, (np.array(states).astype("<u2").tobytes() + carried)[:n_extra]


def shift_of(context):
    return max(context // 4 - 4, 0)


@functools.cache
def table(tail, context):
    power, spread = [(2, 1.10), (4, 0.90), (7, 0.85), (16, 0.82)][tail]
    scale, shift = (1, 1.1892, 1.4142, 1.6818)[context % 4] * 2 ** (context // 4) / 16 / spread, shift_of(context)

    def edge(s):
        v = ((s - 7) << shift) - (2**shift >> 1)
        return (v - 0.4 if v > 0 else v - 0.6) / scale

    def mass(a, b):
        w = (b - a) / 16
        return sum(w / (1 + (a + (i + 0.5) * w) ** 2 / (2 * power - 1)) ** power for i in range(16))

    weights = [mass(edge(s), edge(s + 1)) for s in range(15)] + [2 * mass(edge(15), 4 * edge(15))]
    frequencies = [int(max(1, weight / sum(weights) * 16384 + 0.5)) for weight in weights]
    frequencies[frequencies.index(max(frequencies))] += 16384 - sum(frequencies)
    return [0, *itertools.accumulate(frequencies)]


def residuals(data, rows, columns):
    source, out = Bytes(data), np.zeros((rows, columns), int)
    if (live := source.var()) == 0:
        return out
    flags, side = source.take(1)[0], Bits(source.block())
    group_of = [side.take((columns // 16 - 1).bit_length()) if flags & 4 else c // 16 for c in range(columns)]
    classes = list(itertools.accumulate((side.seg(1) for _ in range(live)), initial=16))[1:]
    offsets = [side.seg(flags >> 3) for _ in range(rows)]
    contexts = [min(max(c + offset, 0), 63) for offset in offsets for c in classes]
    groups, extra = rans(source, [table(flags & 3, context) for context in contexts])
    extra = Bytes(extra)
    planes = [extra.array("<u2", shift_of(context)).tolist() for context in contexts]
    escapes, values = Bits(extra.rest()), []
    for symbols, own in zip(groups, planes, strict=True):
        for i, symbol in enumerate(symbols):
            high = symbol - 7 if symbol < 15 else (escapes.eg(1) + 8) * (-1) ** escapes.take(1)
            values.append(
                (high << len(own)) + sum((plane >> i & 1) << b for b, plane in enumerate(own)) - (2 ** len(own) >> 1)
            )
    out[:, np.argsort(group_of, kind="stable")[: 16 * live]] = np.reshape(values, (rows, -1))
    return out


def coded_bytes(source, size):
    if (period := source.var()) == 0:
        return source.take(size)
    tables = [[0, *itertools.accumulate(source.array("<u2", 16).tolist())] for _ in range(2 * period)]
    groups, extra = rans(source, tables * (size // (16 * period)))
    nibbles = np.array(groups, np.uint8).reshape(-1, period, 2, 16)
    return (nibbles[:, :, 0] | nibbles[:, :, 1] << 4).transpose(0, 2, 1).tobytes() + extra


def opaque(data):
    source = Bytes(data)
    size = source.var()
    return b"".join(coded_bytes(Bytes(source.block()), min(size - at, 2**20)) for at in range(0, size, 2**20))


def lossless(section, count):
    source, sources = Bytes(section), []
    row_bytes, block, repeats = source.var(), source.var(), source.block()
    bits, fresh = Bits(repeats), itertools.count()
    for _ in range(count):
        distance = bits.eg(0) if repeats else 0
        sources.append(sources[-distance] if distance else next(fresh))
    rows = distinct_rows(source, next(fresh), row_bytes, block)
    return b"".join(rows[i * row_bytes :][:row_bytes] for i in sources)


def distinct_rows(source, count, row_bytes, block):
    if block:
        lead, n_blocks = source.var(), count * row_bytes // block
        parts = [(Bytes(source.block()), lead), (source, block - lead)]
        columns = [
            np.frombuffer(coded_bytes(part, n_blocks * size), np.uint8).reshape(n_blocks, size) for part, size in parts
        ]
        return np.hstack(columns).tobytes()
    width, grid, side = row_bytes // 2, source.var(), source.block()
    bits = Bits(side)
    mean, lean = np.array([(bits.seg(1), bits.take(3)) if side else (0, 0) for _ in range(width)]).T
    cells, digits = residuals(source.block(), count, -(-width // 16) * 16)[:, :width], Bits(source.rest())
    for t in range(count):
        cells[t] += mean + ((lean * ((cells[t - 1] if t else mean) - mean) + 4) >> 3)
    out = []
    for cell in cells.ravel().tolist():
        size = max(cell, -1 - cell) << grid | digits.peek(grid)
        ulp = max(size.bit_length() - 11, 0)
        digits.take(max(grid - ulp, 0))
        out.append((cell < 0) << 15 | ((ulp << 10) + (size >> ulp)))
    return np.array(out, "<u2").tobytes()


def matches(tokens, begin):
    """Yield each row's kind and match."""
    for t in range(len(tokens)):
        best = (0, 0)
        for other in range(max(4 - begin, 0), t):
            if tokens[other] == tokens[t]:
                count = next(n for n in range(9) if n in (8, other + 1) or tokens[other - n] != tokens[t - n])
                best = max(best, (count.bit_length(), other))
        yield best


def along_the_sequence(integers, steps, taps, tokens, links, begin):
    y = np.zeros(integers.shape, f32)
    previous = mean = zero = y[0].copy()
    token_means = {}
    for t, (kind, match) in enumerate(links):
        tap, inputs = taps[kind], (y[match], token_means[tokens[t]]) if kind else (zero, zero)
        value = (tap[0] * previous + tap[1] * mean) + (tap[2] * inputs[0] + tap[3] * inputs[1])
        y[t] = (value + integers[t].astype(f32) * steps[t]).clip(-65504, 65504).astype(np.float16)
        if begin + t >= 4:
            previous, mean = y[t], mean + (y[t] - mean) * (f32(1) / f32(min(t + 1 - max(4 - begin, 0), 32)))
            token_means[tokens[t]] = inputs[1] + (y[t] - inputs[1]) / f32(4) if kind else y[t]
    return y


def coarse(v):
    unit = np.abs(v).max(1, keepdims=True) / f32(63)
    return np.trunc(v * (f32(1) / np.maximum(unit, f32(1e-30))) + f32(64.5)) - 64, unit


def fixed(v):
    sums = functools.reduce(np.add, np.abs(v).reshape(len(v), -1, 16).transpose(1, 0, 2))
    for half in (8, 4, 2, 1):
        sums = sums[:, :half] + sums[:, half:]
    unit = np.maximum(np.abs(v).max(1, keepdims=True) / f32(32767), sums / f32(16e6))
    return np.trunc(v * (f32(1) / np.maximum(unit, f32(1e-30))) + np.copysign(f32(0.5), v)), unit


def product(flat, g, rounded, scale):
    integers, unit = rounded
    weights = flat.reshape(-1, integers.shape[1] // g, 16, g).transpose(0, 2, 1, 3).reshape(-1, integers.shape[1])
    return (integers.astype(float) @ weights.T.astype(float)).astype(f32) * (unit * scale)


def lossy_section(section, count, step, factors, sizes):
    source = Bytes(section)
    width, codes = 16 * source.var(), np.frombuffer(source.block(), np.uint8).astype(int)
    steps = np.repeat((1 + codes % 8 / 8) * 2.0 ** (codes // 8 - 20), sizes) if len(codes) else np.full(width, step)
    rows = [source.var() for _ in range(source.var())]
    exact = dict(zip(rows, np.frombuffer(source.block(), "<f2").reshape(-1, width), strict=True))
    assert not source.block()
    bits, means, at = Bits(source.block()), np.zeros(-(-count // 64) * width, f32), 0
    n_means, k = bits.eg(4), bits.take(3)
    for _ in range(n_means):
        at += bits.eg(k) + 1
        means[at - 1] = (bits.eg(0) + 1) * (-1) ** bits.take(1)
    steps = np.tile(steps.astype(f32), (count, 1))
    return (
        residuals(source.rest(), count, width),
        steps * factors,
        means.reshape(-1, width).repeat(64, 0)[:count] * (steps / f32(16)),
        exact,
    )


def decode_run(chunks, tokens, tensors, profile, prefix):
    """`chunks` are (begin, count, method, basis, (step, each row's factor), sections)."""
    begin, _, method, basis, *_ = chunks[0]
    end = chunks[-1][0] + chunks[-1][1]
    maps = {tensor.name: tensor.data for tensor in profile.tensors} if method == 2 else {}
    assert method == 1 or maps["id"].tobytes()[:16] == basis
    source = Bytes(
        profile.fields[f"kvseq.{prefix}_geometry" if prefix else "kvseq.geometry"].contents() if method == 2 else basis
    )
    slices, pairs = source.var(), source.var()
    angles = np.arange(begin, end)[:, None] * source.array("<f4", pairs).astype(float)
    cos, sin, layers, shapes = np.cos(angles).astype(f32), np.sin(angles).astype(f32), source.var(), []
    while len(shapes) < layers:
        shapes += source.var() * [tuple(source.var() for _ in range(4))]
    stages = [(layer, i) for layer, shape in enumerate(shapes) for i in range(min(slices, shape[0]))]
    links = list(matches(tokens[begin:end], begin))
    later = [[18, 46, 0, 0], [12, 10, 10, 32], [8, 4, 28, 24], [6, 0, 42, 16], [4, 0, 50, 10]]

    summary = None
    for stage, (layer, i) in enumerate(stages):
        heads, head_k, head_v, pairing = shapes[layer]
        first, last = (heads * j // min(slices, heads) for j in (i, i + 1))
        sizes = [size for size in (head_k, head_v) for _ in range(last - first) if size]
        parts = [lossy_section(sections[stage], count, *step, sizes) for _, count, _, _, step, sections in chunks]
        integers, steps, m = (np.concatenate([part[field] for part in parts]) for field in range(3))
        start = f"{prefix}.stage.{stage}.".removeprefix(".")
        own = {name.removeprefix(start): data for name, data in maps.items() if name.startswith(start)}
        taps = (
            own["taps"].reshape(5, 4, -1)
            if own
            else np.array(later if layer else [[0, 64, 0, 0]] + [[0, 0, 64, 0]] * 4)
        )
        y = along_the_sequence(integers, steps, taps.astype(f32) / f32(64), tokens[begin:end], links, begin)
        vectors = y + m
        if own:
            summary = product(own["mix"], 4, coarse(summary), own["mix_scale"]) if "mix" in own else np.zeros_like(y)
            x = summary[:, : y.shape[1]]
            x += product(own["axes"], 2, fixed(y * own["axis_scale"]), f32(1))
            x += m
            (rounded, unit), squares, at = fixed(x), Bytes(own["basis"]), 0
            for size in sizes:
                head = slice(at, at := at + size)
                vectors[:, head] = own["mean"][head] + product(
                    squares.array("i1", size * size), 2, (rounded[:, head], unit), own["basis_scale"][head]
                )

        for head in range(last - first if pairing else 0):
            left = head * head_k + (head_k - 2 * pairs) * (pairing > 2) + np.arange(pairs) * (1 + pairing % 2)
            right = left + (1 if pairing % 2 else pairs)
            a, b = vectors[:, left], vectors[:, right]
            vectors[:, left], vectors[:, right] = a * cos - b * sin, a * sin + b * cos
        vectors = vectors.clip(-65504, 65504).astype("<f2")
        for chunk, part in zip(chunks, parts, strict=True):
            for row, values in part[3].items():
                vectors[chunk[0] - begin + row] = values
        k, v = np.split(vectors, [(last - first) * head_k], axis=1)
        tensors[layer].view("<f2")[begin:end, first * head_k : last * head_k] = k
        tensors[layers + layer].view("<f2")[begin:end, first * head_v : last * head_v] = v


def read_layout(source):
    layout = SimpleNamespace(lead=source.block(), bridge=source.block(), shapes=[])
    layout.numbers = [source.var() for _ in range(8)]
    layout.n = layout.numbers[3]
    while len(layout.shapes) < 2 * layout.numbers[-1]:
        layout.shapes += source.var() * [(source.var(), source.var())]
    layout.cells, layout.extras, layout.cell_tokens = source.tokens(), source.var(), source.tokens()
    return layout


def read_chunk(data, begin, count):
    payload = Bytes(data)
    method, basis, step = payload.var(), payload.block(), payload.array("<f4", 1)[0]
    factors, sections = np.ones((count, 1), f32), []
    for row, sixteenths in np.frombuffer(payload.block(), np.uint8).reshape(-1, 2).tolist()[::-1]:
        factors[: row + 1] = sixteenths / 16
    assert payload.var() == 0
    while not payload.ended():
        sections.append(payload.block())
    return begin, count, method, basis, (step, factors), sections


def decode_runs(runs, layout, first, tokens, profile, prefix=""):
    """Return each tensor's rows, from position `first` on."""
    tensors = [np.zeros((first + layout.n, row_bytes), np.uint8) for _, row_bytes in layout.shapes]
    for run in runs:
        if run[0][2]:
            decode_run(run, tokens, tensors, profile, prefix)
            continue
        for begin, count, _, _, _, sections in run:
            for tensor, section in zip([tensor for tensor in tensors if tensor.size], sections, strict=True):
                tensor[begin : begin + count].flat = list(lossless(section, count))
    return [tensor[first:] for tensor in tensors]


def build(layout, first, tokens, tensors, trailer):
    streams, stream, sequence, n, element, hadamard_k, hadamard_v, layers = layout.numbers
    positions = np.argsort(layout.cells) if layout.cells else np.arange(n)
    out = [
        layout.lead,
        np.array(tokens, "<u4").tobytes(),
        layout.bridge,
        struct.pack("<I", streams),
        bytes(4 * stream),
        struct.pack("<I", n),
    ]
    for position in positions:
        more = [(first + position) * (layout.extras - 1)] * 2 + [layout.cell_tokens[position]] if layout.extras else []
        out.append(np.array([first + position, 1, *more, sequence], "<u4").tobytes())
    out.append(struct.pack("<4I", element > 0, layers, hadamard_k, hadamard_v))
    for i, ((kind, row_bytes), tensor) in enumerate(zip(layout.shapes, tensors, strict=True)):
        if row_bytes == 0:
            break
        if element and i >= layers:
            out += [
                struct.pack("<III", kind, element, row_bytes // element),
                tensor[positions].view(f"<u{element}").T.tobytes(),
            ]
        else:
            out += [struct.pack("<IQ", kind, row_bytes), tensor[positions].tobytes()]
    return b"".join([*out, bytes(4 * (streams - stream - 1)), trailer])


def rest(data, tokens, profile):
    source = Bytes(data)
    kept = opaque(source.block())
    if source.ended():
        return kept
    layout, first = read_layout(source), source.var()
    at, runs = first - source.var(), []
    while not source.ended():
        count = source.var()
        runs.append([read_chunk(source.block(), at, count)])
        at += count
    return build(layout, first, [], decode_runs(runs, layout, first, tokens, profile, "window"), kept)


def decompress(file, profile_path=None):
    source = Bytes(file)
    magic, version, size, checksum = struct.unpack("<4sIQQ", source.take(24))
    assert (magic, version, size, checksum) == (b"KVSQ", 1, len(file) - 24, xxhash.xxh3_64_intdigest(file[24:]))
    assert not source.block()
    source.take(18), source.var()
    profile, coded_rest = profile_path and gguf.GGUFReader(profile_path), source.block()
    if source.ended():
        return rest(coded_rest, [], profile)
    layout, tokens, stand_ins = read_layout(source), source.tokens(), source.tokens()
    chunks = [read_chunk(source.block(), begin, min(256, layout.n - begin)) for begin in range(0, layout.n, 256)]
    runs = [list(run) for _, run in itertools.groupby(chunks, lambda chunk: (chunk[0] // 4096, chunk[2], chunk[3]))]
    tensors = decode_runs(runs, layout, 0, stand_ins or tokens, profile)
    return build(layout, 0, tokens, tensors, rest(coded_rest, stand_ins or tokens, profile))
