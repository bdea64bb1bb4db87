"""A slow, plain decoder of the .kvsq files that run no model. It checks docs/format.md, and the fast decoder.

It is written from that page alone, and has its sections and its words. `decompress`, at the end, is the way in.
"""

import bisect
import functools
import itertools
import struct
from dataclasses import dataclass
from typing import NamedTuple

import gguf
import numpy as np
import xxhash
from support.readers import BitReader, ByteReader

f32 = np.float32

LANES = 16  # of a set of rANS states, and so the size of a group of symbols
SLOT_BITS = 14
SLOTS = 2**SLOT_BITS
CHUNK_POSITIONS = 256
RUN_POSITIONS = 4096
TILE_ROWS = 64
N_SINKS = 4
F16_MAX = 65504

LOSSLESS, UNCALIBRATED, CALIBRATED_V1, CALIBRATED = 0, 1, 2, 3


# == rANS ==


def decode_rans(source, tables):
    """Return a group of 16 symbols for each table, and the extra bytes. A table is the start of each symbol's slots."""
    n_sets = source.var()
    n_extra = source.var()
    carried = source.take(max(n_extra - 2 * LANES * n_sets, 0))
    states = source.array("<u4", LANES * n_sets).tolist()
    words = iter(np.frombuffer(source.remainder(), "<u2").tolist())

    groups = []
    for g, starts in enumerate(tables):
        symbols = []
        first_lane = g % n_sets * LANES
        for lane in range(first_lane, first_lane + LANES):
            slot = states[lane] % SLOTS
            symbol = bisect.bisect_right(starts, slot) - 1
            frequency = starts[symbol + 1] - starts[symbol]
            x = frequency * (states[lane] >> SLOT_BITS) + slot - starts[symbol]
            if x < 2**16:
                x = x << 16 | next(words)
            states[lane] = x
            symbols.append(symbol)
        groups.append(symbols)

    assert next(words, None) is None
    assert all(x >> 16 == 1 for x in states)
    low_halves = np.array(states).astype("<u2").tobytes()
    return groups, (low_halves + carried)[:n_extra]


def starts_of(frequencies):
    return [0, *itertools.accumulate(frequencies)]


# == Residuals ==

TAILS = [(2, 1.10), (4, 0.90), (7, 0.85), (16, 0.82)]  # power and spread
ESCAPE = 15


def shift_of(context):
    return max(context // 4 - 4, 0)


@functools.cache
def residual_table(tail, context):
    power, spread = TAILS[tail]
    scale = (1, 1.1892, 1.4142, 1.6818)[context % 4] * 2 ** (context // 4) / 16 / spread
    shift = shift_of(context)

    def edge(s):
        v = ((s - 7) << shift) - (2**shift >> 1)
        return (v - 0.4 if v > 0 else v - 0.6) / scale

    def mass(a, b):
        w = (b - a) / 16
        midpoints = [a + (i + 0.5) * w for i in range(16)]
        return sum(w / (1 + x * x / (2 * power - 1)) ** power for x in midpoints)

    weights = [mass(edge(s), edge(s + 1)) for s in range(ESCAPE)]
    weights.append(2 * mass(edge(ESCAPE), 4 * edge(ESCAPE)))
    frequencies = [int(max(1, weight / sum(weights) * SLOTS + 0.5)) for weight in weights]
    frequencies[frequencies.index(max(frequencies))] += SLOTS - sum(frequencies)
    return starts_of(frequencies)


def decode_residuals(data, n_rows, n_columns):
    source = ByteReader(data)
    matrix = np.zeros((n_rows, n_columns), int)
    n_live_groups = source.var()
    if n_live_groups == 0:
        return matrix
    flags = source.u8()
    tail = flags & 0b11
    is_sorted = flags & 0b100 != 0
    order = flags >> 3

    side = BitReader(source.block())
    if is_sorted:
        group_bits = (n_columns // LANES - 1).bit_length()
        group_of_column = [side.take(group_bits) for _ in range(n_columns)]
    else:
        group_of_column = [column // LANES for column in range(n_columns)]
    classes = 16 + np.cumsum([side.seg(1) for _ in range(n_live_groups)])
    offsets = [side.seg(order) for _ in range(n_rows)]
    contexts = np.add.outer(offsets, classes).clip(0, 63).ravel().tolist()

    groups, extra_bytes = decode_rans(source, [residual_table(tail, context) for context in contexts])
    extra = ByteReader(extra_bytes)
    planes_of_groups = [extra.array("<u2", shift_of(context)).tolist() for context in contexts]
    escapes = BitReader(extra.remainder())
    values = []
    for symbols, planes in zip(groups, planes_of_groups, strict=True):
        shift = len(planes)
        for i, symbol in enumerate(symbols):
            high = escapes.with_sign(escapes.eg(1) + 8) if symbol == ESCAPE else symbol - 7
            low = sum((plane >> i & 1) << bit for bit, plane in enumerate(planes))
            values.append((high << shift) + low - (2**shift >> 1))

    live_columns = np.argsort(group_of_column, kind="stable")[: LANES * n_live_groups]
    matrix[:, live_columns] = np.reshape(values, (n_rows, -1))
    return matrix


# == Opaque bytes ==


def decode_coded_bytes(source, size):
    period = source.var()
    if period == 0:
        return source.take(size)
    tables = [starts_of(source.array("<u2", 16).tolist()) for _ in range(2 * period)]
    n_repeats = size // (LANES * period)
    groups, leftover = decode_rans(source, tables * n_repeats)
    symbols = np.array(groups, np.uint8).reshape(n_repeats, period, 2, LANES)
    by_place = symbols[:, :, 0] | symbols[:, :, 1] << 4
    return by_place.transpose(0, 2, 1).tobytes() + leftover


def decode_opaque_bytes(data):
    source = ByteReader(data)
    size = source.var()
    mebibyte = 2**20
    parts = [
        decode_coded_bytes(ByteReader(source.block()), min(size - at, mebibyte)) for at in range(0, size, mebibyte)
    ]
    return b"".join(parts)


# == Lossless sections ==


def decode_lossless_section(section, count):
    """Return a matrix of bytes, with a row for each position."""
    source = ByteReader(section)
    row_bytes = source.var()
    block_bytes = source.var()
    repeats = source.block()

    distances = BitReader(repeats)
    new_row_of = []  # for each row, which of the new rows it equals
    n_new = 0
    for _ in range(count):
        distance = distances.eg(0) if repeats else 0
        if distance == 0:
            new_row_of.append(n_new)
            n_new += 1
        else:
            new_row_of.append(new_row_of[-distance])

    if block_bytes == 0:
        new_rows = decode_f16_rows(source, n_new, width=row_bytes // 2)
    else:
        new_rows = decode_ggml_blocks(source, n_new * row_bytes // block_bytes, block_bytes)
    return np.frombuffer(new_rows, np.uint8).reshape(n_new, row_bytes)[new_row_of]


def decode_ggml_blocks(source, n_blocks, block_bytes):
    def columns(reader, width):
        return np.frombuffer(decode_coded_bytes(reader, n_blocks * width), np.uint8).reshape(n_blocks, width)

    n_lead = source.var()
    lead_bytes = columns(ByteReader(source.block()), n_lead)
    other_bytes = columns(source, block_bytes - n_lead)
    return np.hstack([lead_bytes, other_bytes]).tobytes()


def decode_f16_rows(source, n_rows, width):
    grid = source.var()
    predictors = source.block()
    mean = np.zeros(width, int)
    slope = np.zeros(width, int)
    if predictors:
        bits = BitReader(predictors)
        for column in range(width):
            mean[column] = bits.seg(1)
            slope[column] = bits.take(3)

    padded_width = (width + LANES - 1) // LANES * LANES
    cells = decode_residuals(source.block(), n_rows, padded_width)[:, :width]
    above = mean
    for row in cells:
        row += mean + ((slope * (above - mean) + 4) >> 3)
        above = row

    digits = BitReader(source.remainder())
    values = []
    for cell in cells.ravel().tolist():
        sign = 0
        if cell < 0:
            sign = 0x8000
            cell = -1 - cell
        size = cell << grid | digits.peek(grid)
        ulp = max(size.bit_length() - 11, 0)
        digits.take(max(grid - ulp, 0))
        values.append(sign | ((ulp << 10) + (size >> ulp)))
    return np.array(values, "<u2").tobytes()


# == A chunk's payload ==


@dataclass
class Chunk:
    begin: int
    count: int
    method: int
    basis: bytes
    step: np.float32
    step_scales: np.ndarray  # a column, with one for each row
    sections: list


def read_chunk(payload, begin, count):
    source = ByteReader(payload)
    method = source.u8()
    basis = source.block()
    (step,) = source.array("<f4", 1)
    step_scales = np.ones((count, 1), f32)
    pairs_or_ends = source.block()
    pairs = [] if method == 3 else np.frombuffer(pairs_or_ends, np.uint8).reshape(-1, 2).tolist()
    for last_row, sixteenths in reversed(pairs):
        step_scales[: last_row + 1] = sixteenths / 16
    reference_end = source.var()
    assert reference_end == 0, "only a store has deltas"
    sections = []
    while not source.at_end():
        sections.append(source.block())
    return Chunk(begin, count, method, basis, step, step_scales, sections)


# == Lossy sections ==


class Stage(NamedTuple):
    """Heads `first_head` up to `end_head` of one layer."""

    layer: int
    first_head: int
    end_head: int
    k_size: int
    v_size: int
    pairing: int

    @property
    def n_heads(self):
        return self.end_head - self.first_head

    @property
    def head_sizes(self):
        """The size of each K head, and then of each V head. MLA has no V."""
        return [size for size in [self.k_size] * self.n_heads + [self.v_size] * self.n_heads if size > 0]


class Geometry(NamedTuple):
    frequencies: np.ndarray
    n_layers: int
    stages: list


def read_geometry(data):
    source = ByteReader(data)
    n_slices = source.var()
    frequencies = source.array("<f4", source.var())
    n_layers = source.var()
    layers = []
    while len(layers) < n_layers:
        n_equal = source.var()
        layers += n_equal * [(source.var(), source.var(), source.var(), source.u8())]

    stages = []
    for layer, (n_heads, k_size, v_size, pairing) in enumerate(layers):
        m = min(n_slices, n_heads)
        for i in range(m):
            stages.append(Stage(layer, n_heads * i // m, n_heads * (i + 1) // m, k_size, v_size, pairing))
    return Geometry(frequencies, n_layers, stages)


class LossySection(NamedTuple):
    """Each matrix has a row for each position."""

    integers: np.ndarray
    steps: np.ndarray  # with the step scales applied
    tile_means: np.ndarray  # as they are added
    exact_rows: dict


def read_lossy_section(section, chunk, stage):
    source = ByteReader(section)
    width = 16 * source.var()

    coded_steps = source.block()
    step_scales = chunk.step_scales
    mean_shares = f32(1)
    if chunk.method == CALIBRATED:
        step_scales = mean_shares = read_row_steps(coded_steps, chunk.count)
    if chunk.method == UNCALIBRATED:
        head_codes = np.frombuffer(coded_steps, np.uint8).astype(int)
        head_steps = (1 + head_codes % 8 / 8) * 2.0 ** (head_codes // 8 - 20)
        steps = np.repeat(head_steps, stage.head_sizes).astype(f32)
    else:
        steps = np.full(width, chunk.step, f32)

    rows = [source.var() for _ in range(source.var())]
    exact_rows = dict(zip(rows, np.frombuffer(source.block(), "<f2").reshape(-1, width), strict=True))
    blends = source.block()
    assert blends == b"", "the topk predictor runs the model"
    tile_means = read_tile_means(source.block(), chunk.count, width)
    integers = decode_residuals(source.remainder(), chunk.count, width)
    return LossySection(integers, steps * step_scales, tile_means * (steps / f32(16)) * mean_shares, exact_rows)


def read_row_steps(data, n_rows):
    """Return method 3's step scales, as a column."""
    bits = BitReader(data)
    median = bits.seg(2)
    k = bits.take(2)
    codes = np.array([[median + bits.seg(k)] for _ in range(n_rows)])
    return np.array([1, 1.1892, 1.4142, 1.6818], f32)[codes % 4] * (2.0 ** (codes // 4)).astype(f32)


def read_tile_means(data, n_rows, width):
    """Return each row's tile mean."""
    bits = BitReader(data)
    n_tiles = (n_rows + TILE_ROWS - 1) // TILE_ROWS
    means = np.zeros(n_tiles * width, f32)
    n_nonzero = bits.eg(4)
    k = bits.take(3)
    index = -1
    for _ in range(n_nonzero):
        index += 1 + bits.eg(k)
        means[index] = bits.with_sign(bits.eg(0) + 1)
    return means.reshape(n_tiles, width).repeat(TILE_ROWS, axis=0)[:n_rows]


def find_matches(tokens, first_non_sink):
    """Return the kind and the match of each row of a run."""
    matches = []
    for row in range(len(tokens)):
        best = (0, 0)
        for other in range(first_non_sink, row):
            n_equal = 0
            while n_equal < min(8, other + 1) and tokens[other - n_equal] == tokens[row - n_equal]:
                n_equal += 1
            if n_equal > 0:
                kind = n_equal.bit_length()  # 1, 2, 3 or 4 for at least 1, 2, 4 or 8
                best = max(best, (kind, other))
        matches.append(best)
    return matches


# Method 1's taps, by kind.
FIRST_LAYER_TAPS = np.array([[0, 64, 0, 0], [0, 0, 64, 0], [0, 0, 64, 0], [0, 0, 64, 0], [0, 0, 64, 0]])
OTHER_LAYERS_TAPS = np.array([[18, 46, 0, 0], [12, 10, 10, 32], [8, 4, 28, 24], [6, 0, 42, 16], [4, 0, 50, 10]])


def along_the_sequence(residuals, taps_in_64ths, tokens, matches, first_non_sink):
    """Return y. `residuals` are the integers times their steps."""
    taps = taps_in_64ths.astype(f32) / f32(64)
    y = np.zeros(residuals.shape, f32)
    zero = np.zeros(residuals.shape[1], f32)
    previous = zero
    mean = zero
    token_means = {}
    for row, (kind, match) in enumerate(matches):
        tap = taps[kind]
        matched = y[match] if kind > 0 else zero
        token_mean = token_means[tokens[row]] if kind > 0 else zero
        prediction = (tap[0] * previous + tap[1] * mean) + (tap[2] * matched + tap[3] * token_mean)
        y[row] = round_to_f16(prediction + residuals[row])
        if row >= first_non_sink:
            previous = y[row]
            mean = mean + (y[row] - mean) * (f32(1) / f32(min(row + 1 - first_non_sink, 32)))
            token_means[tokens[row]] = y[row] if kind == 0 else token_mean + (y[row] - token_mean) / f32(4)
    return y


def round_to_f16(values):
    return values.clip(-F16_MAX, F16_MAX).astype("<f2")


def inverse_of(unit):
    return f32(1) / np.maximum(unit, f32(1e-30))


def to_i7(v):
    unit = np.abs(v).max(axis=1, keepdims=True) / f32(63)
    return np.trunc(v * inverse_of(unit) + f32(64.5)) - 64, unit


def to_i16(v):
    # The order of these sums is part of the format, since each rounds.
    sums = np.zeros((len(v), 16), f32)
    for begin in range(0, v.shape[1], 16):
        sums += np.abs(v[:, begin : begin + 16])
    for half in (8, 4, 2, 1):
        sums = sums[:, :half] + sums[:, half:]
    unit = np.maximum(np.abs(v).max(axis=1, keepdims=True) / f32(32767), sums / f32(16e6))
    return np.trunc(v * inverse_of(unit) + np.copysign(f32(0.5), v)), unit


def product(flat_weights, integers, unit, scale, g):
    """`flat_weights` are in panels of 16 outputs, with `g` inputs side by side."""
    n_inputs = integers.shape[1]
    weights = flat_weights.reshape(-1, n_inputs // g, 16, g).transpose(0, 2, 1, 3).reshape(-1, n_inputs)
    exact_sums = integers.astype(np.float64) @ weights.T.astype(np.float64)
    return exact_sums.astype(f32) * (unit * scale)


def across_stages(y, m, last_summary, maps, stage):
    """Return the vectors of a method with a profile, and the summary for the next stage."""
    n_joint = len(maps["axis_scale"])
    n_direct = y.shape[1] - n_joint
    summary = np.zeros((len(y), n_joint), f32)
    if "mix" in maps:
        summary = product(maps["mix"], *last_summary, maps["mix_scale"], g=4)
    joint = summary[:, :n_joint]  # a view, so the summary changes with it
    joint += product(maps["axes"], *to_i16(y[:, :n_joint] * maps["axis_scale"]), f32(1), g=2)
    joint += m[:, n_direct:]
    rounded_summary = to_i7(summary * maps.get("summary_scale", f32(1)))

    direct = y[:, n_joint:]
    if "direct_mix" in maps:
        direct = product(maps["direct_mix"], *rounded_summary, maps["direct_scale"], g=4) + direct
    x = np.hstack([direct + m[:, :n_direct], joint])

    integers, unit = to_i16(x)
    if "order" in maps:
        groups = integers.reshape(len(y), -1, 16)
        integers = groups[:, np.argsort(maps["order"])].reshape(y.shape)
    squares = ByteReader(maps["basis"])
    vectors = np.empty_like(y)
    begin = 0
    for size in stage.head_sizes:
        head = slice(begin, begin + size)
        basis = squares.array("i1", size * size)
        vectors[:, head] = maps["mean"][head] + product(basis, integers[:, head], unit, maps["basis_scale"][head], g=2)
        begin += size
    return vectors, rounded_summary


def apply_rope(vectors, positions, frequencies, stage):
    if stage.pairing == 0:
        return
    n_pairs = len(frequencies)
    angles = np.outer(positions, frequencies.astype(np.float64))
    cos = np.cos(angles).astype(f32)
    sin = np.sin(angles).astype(f32)
    if stage.pairing in (1, 3):
        left = 2 * np.arange(n_pairs)
        right = left + 1
    else:
        left = np.arange(n_pairs)
        right = left + n_pairs
    n_unrotated = stage.k_size - 2 * n_pairs if stage.pairing in (3, 4) else 0

    for head in range(stage.n_heads):
        start = head * stage.k_size + n_unrotated
        a = vectors[:, start + left]
        b = vectors[:, start + right]
        vectors[:, start + left] = a * cos - b * sin
        vectors[:, start + right] = a * sin + b * cos


class Profile:
    """The whole-cache part of a profile, or with `is_window` the part for a sliding window's layers."""

    def __init__(self, path, is_window):
        self._file = gguf.GGUFReader(path)
        self._tensors = {tensor.name: tensor.data for tensor in self._file.tensors}
        self._geometry_key = "kvseq.window_geometry" if is_window else "kvseq.geometry"
        self._prefix = "window." if is_window else ""
        self.id = self._tensors["id"].tobytes()[:16]

    def geometry(self):
        return read_geometry(self._file.fields[self._geometry_key].contents())

    def maps(self, stage_number):
        prefix = f"{self._prefix}stage.{stage_number}."
        return {name.removeprefix(prefix): data for name, data in self._tensors.items() if name.startswith(prefix)}


def decode_lossy_run(chunks, all_tokens, tensors, profile):
    """Decode consecutive chunks of one method and basis into their rows of `tensors`."""
    begin = chunks[0].begin
    end = chunks[-1].begin + chunks[-1].count
    is_calibrated = chunks[0].method in (CALIBRATED_V1, CALIBRATED)
    if is_calibrated:
        assert profile.id == chunks[0].basis
        geometry = profile.geometry()
    else:
        geometry = read_geometry(chunks[0].basis)
    tokens = all_tokens[begin:end]
    first_non_sink = max(N_SINKS - begin, 0)
    matches = find_matches(tokens, first_non_sink)

    summary = None
    for number, stage in enumerate(geometry.stages):
        sections = [read_lossy_section(chunk.sections[number], chunk, stage) for chunk in chunks]
        residuals = np.concatenate([section.integers.astype(f32) * section.steps for section in sections])
        m = np.concatenate([section.tile_means for section in sections])
        if is_calibrated:
            maps = profile.maps(number)
            y = along_the_sequence(residuals, maps["taps"].reshape(5, 4, -1), tokens, matches, first_non_sink)
            vectors, summary = across_stages(y, m, summary, maps, stage)
        else:
            taps = FIRST_LAYER_TAPS if stage.layer == 0 else OTHER_LAYERS_TAPS
            vectors = along_the_sequence(residuals, taps, tokens, matches, first_non_sink) + m

        apply_rope(vectors, np.arange(begin, end), geometry.frequencies, stage)
        rows = round_to_f16(vectors)
        for chunk, section in zip(chunks, sections, strict=True):
            for row, values in section.exact_rows.items():
                rows[chunk.begin - begin + row] = values

        k, v = np.split(rows, [stage.n_heads * stage.k_size], axis=1)
        k_tensor = tensors[stage.layer].view("<f2")
        v_tensor = tensors[geometry.n_layers + stage.layer].view("<f2")
        k_tensor[begin:end, stage.first_head * stage.k_size : stage.end_head * stage.k_size] = k
        v_tensor[begin:end, stage.first_head * stage.v_size : stage.end_head * stage.v_size] = v


def decode_runs(runs, layout, first_position, tokens, profile):
    """Return each tensor as a matrix of bytes, with a row for each position from `first_position` on."""
    tensors = [np.zeros((first_position + layout.n, row_bytes), np.uint8) for _, row_bytes in layout.tensor_shapes]
    coded_tensors = [tensor for tensor in tensors if tensor.size > 0]
    for run in runs:
        if run[0].method != LOSSLESS:
            decode_lossy_run(run, tokens, tensors, profile)
            continue
        for chunk in run:
            for tensor, section in zip(coded_tensors, chunk.sections, strict=True):
                tensor[chunk.begin : chunk.begin + chunk.count] = decode_lossless_section(section, chunk.count)
    return [tensor[first_position:] for tensor in tensors]


# == llama.cpp's states ==


class Layout:
    def __init__(self, source):
        self.lead = source.block()
        self.bridge = source.block()
        self.n_streams = source.var()
        self.stream = source.var()
        self.sequence = source.var()
        self.n = source.var()
        self.v_element_bytes = source.var()  # 0 unless V is transposed
        self.k_hadamard = source.var()
        self.v_hadamard = source.var()
        self.n_layers = source.var()
        self.tensor_shapes = []  # the ggml type and the row bytes of each layer's K, and then of each layer's V
        while len(self.tensor_shapes) < 2 * self.n_layers:
            n_equal = source.var()
            self.tensor_shapes += n_equal * [(source.var(), source.var())]
        self.cells = source.tokens()
        self.dialect, self.extras = divmod(source.u8(), 16)
        self.cell_tokens = source.tokens()


def u32s(*numbers):
    return np.array(numbers, "<u4").tobytes()


def build_state(layout, first_position, tokens, tensors, trailer):
    state = bytearray(layout.lead + u32s(*tokens) + layout.bridge)
    if layout.dialect < 3:
        state += u32s(layout.n_streams)
    state += u32s(0) * layout.stream  # the empty streams before this one
    state += u32s(layout.n)

    row_of_cell = np.argsort(layout.cells) if layout.cells else np.arange(layout.n)
    for row in row_of_cell:
        position = first_position + row
        state += u32s(position, 1)
        if layout.extras != 0:
            x_and_y = position if layout.extras == 2 else 0
            state += u32s(x_and_y, x_and_y)
        if layout.extras != 0 and layout.dialect < 2:
            state += u32s(layout.cell_tokens[row])
        state += u32s(layout.sequence)

    element_bytes = layout.v_element_bytes
    is_v_transposed = element_bytes > 0
    state += u32s(1 if is_v_transposed else 0, layout.n_layers)
    if layout.dialect == 0:
        state += u32s(layout.k_hadamard, layout.v_hadamard)
    for i, ((ggml_type, row_bytes), tensor) in enumerate(zip(layout.tensor_shapes, tensors, strict=True)):
        is_v = i >= layout.n_layers
        if row_bytes == 0:  # MLA has no V
            continue
        if is_v and is_v_transposed:
            state += u32s(ggml_type, element_bytes, row_bytes // element_bytes)
            state += tensor[row_of_cell].view(f"<u{element_bytes}").T.tobytes()
        else:
            state += struct.pack("<IQ", ggml_type, row_bytes)
            state += tensor[row_of_cell].tobytes()

    state += u32s(0) * (layout.n_streams - layout.stream - 1)
    return bytes(state + trailer)


# == A checkpoint ==


def decode_checkpoint(data, tokens, profile_path):
    source = ByteReader(data)
    opaque_bytes = decode_opaque_bytes(source.block())
    if source.at_end():
        return opaque_bytes

    layout = Layout(source)
    begin = source.var()
    lead_in = source.var()
    runs = []
    position = begin - lead_in
    while not source.at_end():
        count = source.var()
        runs.append([read_chunk(source.block(), position, count)])
        position += count
    profile = Profile(profile_path, is_window=True) if profile_path else None
    tensors = decode_runs(runs, layout, begin, tokens, profile)
    return build_state(layout, begin, [], tensors, trailer=opaque_bytes)


# == A .kvsq file ==


def decompress(file, profile_path=None):
    """Return the state that the bytes of a .kvsq file hold."""
    source = ByteReader(file)
    magic, version, size, checksum = struct.unpack("<4sIQQ", source.take(24))
    assert magic == b"KVSQ"
    assert version in (1, 2)
    assert size == len(file) - 24
    assert checksum == xxhash.xxh3_64_intdigest(file[24:])
    forward = source.block()
    assert forward == b"", "this file runs a model"
    source.u8()  # the level
    source.u8()  # the form
    source.take(16)  # the weights
    source.var()  # the raw bytes
    checkpoint = source.block()
    if source.at_end():
        return decode_checkpoint(checkpoint, [], profile_path)

    layout = Layout(source)
    head_tokens = source.tokens()
    tokens_to_match = source.tokens() or head_tokens  # the stand-in tokens, if there are any
    chunks = [
        read_chunk(source.block(), begin, min(CHUNK_POSITIONS, layout.n - begin))
        for begin in range(0, layout.n, CHUNK_POSITIONS)
    ]
    grouped = itertools.groupby(chunks, lambda chunk: (chunk.begin // RUN_POSITIONS, chunk.method, chunk.basis))
    runs = [list(run) for _, run in grouped]
    profile = Profile(profile_path, is_window=False) if profile_path else None
    tensors = decode_runs(runs, layout, 0, tokens_to_match, profile)
    return build_state(layout, 0, head_tokens, tensors, decode_checkpoint(checkpoint, tokens_to_match, profile_path))
