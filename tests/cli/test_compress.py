"""compress, decompress and inspect, on states that llama.cpp saved."""

import ctypes
import struct

import llama_cpp
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import kl, kvseq, load, log_probabilities, refusal, report, sequence_buffer, set_sequence

import pykvseq

N = 300


def saved_forms(llm, tokens, folder):
    array = (llama_cpp.llama_token * len(tokens))(*tokens)
    assert llama_cpp.llama_state_seq_save_file(llm.ctx, bytes(folder / "seq"), 0, array, len(tokens))
    assert llama_cpp.llama_state_save_file(llm.ctx, bytes(folder / "ctx"), array, len(tokens))
    # As llama-server packs its tokens, with no media; then what it appends.
    area = [-1, 1, len(tokens), *tokens, 0]
    assert llama_cpp.llama_state_seq_save_file(
        llm.ctx, bytes(folder / "slot"), 0, (ctypes.c_int32 * len(area))(*area), len(area)
    )
    return {
        "sequence buffer": sequence_buffer(llm),
        "sequence file": (folder / "seq").read_bytes(),
        "server slot file": (folder / "slot").read_bytes() + b"SCKP" + bytes(range(200)),
        "context buffer": bytes(llm.save_state().llama_state),
        "context file": (folder / "ctx").read_bytes(),
    }


@pytest.fixture(scope="module", params=[True, False], ids=["flash", "transposed"])
def prefill(request, model, text, tmp_path_factory):
    llm = load(model, flash_attn=request.param, logits_all=True)
    tokens = llm.tokenize(text(N + 100).encode())
    llm.eval(tokens[:N])
    return llm, tokens, saved_forms(llm, tokens[:N], tmp_path_factory.mktemp("states"))


@pytest.fixture(scope="module")
def state(model, tmp_path_factory):
    llm = load(model)
    llm.eval(list(range(100, 120)))
    return saved_forms(llm, list(range(100, 120)), tmp_path_factory.mktemp("state"))["sequence file"]


def test_every_form_round_trips(prefill, model):
    llm, _, forms = prefill
    for form, state in forms.items():
        packed = pykvseq.compress(state, model, "lossless")
        assert pykvseq.decompress(packed, model) == state
        described = pykvseq.inspect(packed)
        assert (described["form"], described["tokens"], described["opaque"]) == (form, N, False)
        assert described["v_transposed"] == (llm.context_params.flash_attn_type == 0)
        assert described["bits_per_value"] < 13.3

        packed = pykvseq.compress(state, model)
        lossy = pykvseq.decompress(packed, model)
        assert pykvseq.inspect(packed)["bits_per_value"] < 5
        assert (len(lossy), lossy[:3000]) == (len(state), state[:3000])


def test_llama_cpp_predicts_much_the_same_from_a_lossy_state(prefill, model):
    llm, tokens, forms = prefill

    def after(state):
        set_sequence(llm, state, tokens[:N])
        return log_probabilities(llm, tokens[N:])

    state = forms["sequence buffer"]
    reference = after(state)
    high, compact = (
        kl(reference, after(pykvseq.decompress(pykvseq.compress(state, model, level), model)))
        for level in ("high", "compact")
    )
    assert 0 < high < 0.005
    assert high < compact < 0.012


@pytest.mark.parametrize(("family", "opaque"), [("gemma3", False), ("mamba", True)])
def test_a_state_with_no_whole_attention_cache_is_kept_whole_at_any_level(tiny, family, opaque):
    llm = load(tiny(family))
    llm.eval(list(range(100, 150)))
    state = sequence_buffer(llm)
    assert pykvseq.decompress(pykvseq.compress(state, tiny(family), "lossless"), tiny(family)) == state
    packed = pykvseq.compress(state, tiny(family), "compact")
    restored = pykvseq.decompress(packed, tiny(family))
    assert (len(restored), restored == state) == (len(state), opaque)
    assert pykvseq.inspect(packed).items() >= {"opaque": opaque, "level": "lossless" if opaque else "compact"}.items()


def test_the_commands_round_trip(state, model, tmp_path):
    source, packed, restored = (tmp_path / name for name in ("my stäte.bin", "a b.kvsq", "out.bin"))
    source.write_bytes(state)
    restored.write_text("to be replaced")
    kvseq("compress", source, "-m", model, "-o", packed, "--level", "lossless")
    kvseq("decompress", packed, "-m", model, "-o", restored)
    assert restored.read_bytes() == state
    assert report("inspect", packed)["bytes"] == packed.stat().st_size
    assert "sequence file" in kvseq("inspect", packed).stdout


def test_calibrating_is_suggested_once(state, model, tmp_path):
    (tmp_path / "in").write_bytes(state)
    said = [kvseq("compress", tmp_path / "in", "-m", model, "-o", tmp_path / "out").stderr for _ in range(2)]
    assert "kvseq calibrate" in said[0]
    assert said[1] == ""


def test_bad_input_is_named_and_the_output_untouched(state, model, requantized, tiny, tmp_path):
    packed = pykvseq.compress(state, model)
    flipped = packed[:999] + bytes([packed[999] ^ 1]) + packed[1000:]
    body = 12 + 4 * 20
    folder = tmp_path / "files"
    folder.mkdir()
    source, output = folder / "in", folder / "out"
    output.write_text("precious")
    for command, content, weights, error, cause in [
        ("compress", b"", model, pykvseq.FormatError, "empty"),
        ("compress", state[:50], model, pykvseq.FormatError, "truncated"),
        ("compress", state[:-1], model, pykvseq.FormatError, "truncated"),
        ("compress", state[:body] + b"\xff" * 8 + state[body + 8 :], model, pykvseq.FormatError, "damaged"),
        ("compress", state + b"junk!", model, pykvseq.FormatError, "damaged"),
        ("compress", state[:4] + struct.pack("<I", 3) + state[8:], model, pykvseq.FormatError, "version 3"),
        ("compress", b"Dear diary, today I", model, pykvseq.FormatError, "not a llama.cpp state"),
        ("compress", packed, model, pykvseq.FormatError, "not a llama.cpp state"),
        ("compress", state, tiny("llama"), pykvseq.ModelError, "another shape"),
        ("compress", state, folder / "absent.gguf", pykvseq.ModelError, "absent.gguf: No such file"),
        ("compress", state, output, pykvseq.ModelError, "not a GGUF"),
        ("decompress", b"", model, pykvseq.FormatError, "empty"),
        ("decompress", packed[:-1], model, pykvseq.FormatError, "truncated"),
        ("decompress", flipped, model, pykvseq.FormatError, "damaged"),
        ("decompress", state, model, pykvseq.FormatError, "not a .kvsq"),
        ("decompress", packed, requantized, pykvseq.ModelError, "another model"),
    ]:
        source.write_bytes(content)
        assert cause in refusal(command, source, "-m", weights, "-o", output)
        assert (output.read_text(), len(list(folder.iterdir()))) == ("precious", 2)
        with pytest.raises(error, match=cause):
            getattr(pykvseq, command)(content, weights)

    source.write_bytes(packed)
    assert "nowhere/out: No such file" in refusal("decompress", source, "-m", model, "-o", folder / "nowhere" / "out")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(at=st.integers(0, 400), junk=st.binary(min_size=1, max_size=4))
def test_a_state_with_any_header_is_refused_or_kept_exactly(state, model, at, junk):
    changed = state[:at] + junk + state[at + len(junk) :]
    try:
        packed = pykvseq.compress(changed, model, "lossless")
    except (pykvseq.FormatError, pykvseq.ModelError):
        assert changed != state
    else:
        assert pykvseq.decompress(packed, model) == changed
