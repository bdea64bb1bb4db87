"""compress, decompress and inspect take every form of state that llama.cpp saves, and name what they refuse."""

import resource
import struct

import llama_cpp
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.command import LOSSLESS, kvseq, refusal, report, start
from support.fidelity import kl, log_probabilities
from support.llama import load, save_sequence_file, sequence_buffer, set_sequence, token_array
from support.marks import in_full

import pykvseq

N_PREFIX = 300
N_SHORT = 20


def saved_forms(llm, tokens, folder):
    """Return the state that the Llama holds in each of llama.cpp's forms, by the name that `inspect` gives it."""
    save_sequence_file(llm, folder / "sequence", tokens)
    assert llama_cpp.llama_state_save_file(llm.ctx, bytes(folder / "context"), token_array(tokens), len(tokens))
    # llama-server wraps its tokens like this when there are no media, and appends its checkpoints.
    save_sequence_file(llm, folder / "slot", [-1, 1, len(tokens), *tokens, 0])
    checkpoints = b"SCKP" + bytes(range(200))
    return {
        "sequence buffer": sequence_buffer(llm),
        "sequence file": (folder / "sequence").read_bytes(),
        "server slot file": (folder / "slot").read_bytes() + checkpoints,
        "context buffer": bytes(llm.save_state().llama_state),
        "context file": (folder / "context").read_bytes(),
    }


@pytest.fixture(scope="module")
def short_state(model, tmp_path_factory):
    """The bytes of a sequence file of N_SHORT tokens."""
    llm = load(model)
    tokens = list(range(100, 100 + N_SHORT))
    llm.eval(tokens)
    path = tmp_path_factory.mktemp("state") / "sequence"
    save_sequence_file(llm, path, tokens)
    return path.read_bytes()


@pytest.mark.parametrize("layout", ["flash", "transposed"])
def test_every_form_round_trips(model, text, tmp_path, layout):
    llm = load(model, flash_attn=layout == "flash")
    tokens = llm.tokenize(text(N_PREFIX).encode())
    llm.eval(tokens)
    for form, state in saved_forms(llm, tokens, tmp_path).items():
        packed = pykvseq.compress(state, model, "lossless")
        assert pykvseq.decompress(packed, model) == state
        described = pykvseq.inspect(packed)
        assert described.items() >= {"form": form, "tokens": N_PREFIX, "opaque": False}.items()
        assert described["v_transposed"] == (layout == "transposed")
        assert described["bits_per_value"] < 13.3

        packed = pykvseq.compress(state, model, "high")
        assert pykvseq.inspect(packed)["bits_per_value"] < 5
        lossy = pykvseq.decompress(packed, model)
        assert len(lossy) == len(state)
        assert lossy[:3000] == state[:3000]  # the tokens and the cells, which come before any KV


@pytest.mark.parametrize("layout", [*in_full("flash"), "transposed"])
def test_llama_cpp_predicts_much_the_same_from_a_lossy_state(model, text, layout):
    llm = load(model, flash_attn=layout == "flash", logits_all=True)
    tokens = llm.tokenize(text(N_PREFIX + 100).encode())
    prefix, tail = tokens[:N_PREFIX], tokens[N_PREFIX:]
    llm.eval(prefix)
    state = sequence_buffer(llm)
    reference = log_probabilities(llm, tail)

    def kl_at(level):
        set_sequence(llm, pykvseq.decompress(pykvseq.compress(state, model, level), model), prefix)
        return kl(reference, log_probabilities(llm, tail))

    high = kl_at("high")
    assert 0 < high < 0.005
    assert high < kl_at("compact") < 0.012


@pytest.mark.parametrize(("family", "is_opaque"), [("gemma3", False), ("mamba", True)])
def test_a_state_with_no_whole_attention_cache_is_kept_whole_at_any_level(small, family, is_opaque):
    model = small(family)
    llm = load(model)
    llm.eval(list(range(100, 150)))
    state = sequence_buffer(llm)
    assert pykvseq.decompress(pykvseq.compress(state, model, "lossless"), model) == state

    packed = pykvseq.compress(state, model, "compact")
    restored = pykvseq.decompress(packed, model)
    described = pykvseq.inspect(packed)
    assert len(restored) == len(state)
    assert described["opaque"] == is_opaque
    if is_opaque:
        assert described["level"] == "lossless"
        assert restored == state
    else:
        assert described["level"] == "compact"
        assert restored != state


def test_the_commands_round_trip(short_state, model, tmp_path):
    source = tmp_path / "my stäte.bin"
    packed = tmp_path / "a b.kvsq"
    restored = tmp_path / "out.bin"
    source.write_bytes(short_state)
    restored.write_text("to be replaced")
    kvseq("compress", source, "-m", model, "-o", packed, *LOSSLESS)
    kvseq("decompress", packed, "-m", model, "-o", restored)
    assert restored.read_bytes() == short_state
    assert report("inspect", packed)["bytes"] == packed.stat().st_size
    assert "sequence file" in kvseq("inspect", packed).stdout


def test_decompressing_replaces_the_target_of_a_link_and_leaves_no_other_file(short_state, model, tmp_path):
    folder = tmp_path / "files"
    folder.mkdir()
    packed, target, link = folder / "packed", folder / "target", folder / "link"
    packed.write_bytes(pykvseq.compress(short_state, model))
    target.write_text("precious")
    link.symlink_to(target)
    words = "decompress", packed, "-m", model, "-o", link

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(short_state) // 2,) * 2)

    assert start(*words, preexec_fn=limit_file_size).wait() == 1
    assert target.read_text() == "precious"

    kvseq(*words)
    assert link.is_symlink()
    assert target.read_bytes() == pykvseq.decompress(packed.read_bytes(), model)
    assert target.stat().st_mode & 0o777 == 0o600
    assert set(folder.iterdir()) == {packed, target, link}


@pytest.mark.parametrize("name", ["-", "/dev/stdout"])
def test_standard_output_is_written_where_the_shell_left_it(short_state, model, tmp_path, name):
    packed = tmp_path / "packed"
    packed.write_bytes(pykvseq.compress(short_state, model, "lossless"))
    log = tmp_path / "log"
    log.write_bytes(b"earlier")
    words = "decompress", packed, "-m", model, "-o", name
    with log.open("ab") as appending:
        assert start(*words, stdout=appending).wait() == 0
    assert log.read_bytes() == b"earlier" + short_state
    assert kvseq(*words).stdout.encode(errors="surrogateescape") == short_state


def test_calibrating_is_suggested_once(short_state, model, tmp_path):
    (tmp_path / "in").write_bytes(short_state)
    words = "compress", tmp_path / "in", "-m", model, "-o", tmp_path / "out"
    assert "kvseq calibrate" in kvseq(*words).stderr
    assert kvseq(*words).stderr == ""


def overwritten(content, offset, replacement):
    return content[:offset] + replacement + content[offset + len(replacement) :]


def test_bad_input_is_named_and_the_output_untouched(short_state, model, requantized, small, tmp_path):
    state = short_state
    packed = pykvseq.compress(state, model)
    body_offset = 12 + 4 * N_SHORT  # after the magic, the version, the count and the tokens
    folder = tmp_path / "files"
    folder.mkdir()
    source = folder / "in"
    output = folder / "out"
    output.write_text("precious")
    for command, content, weights, error, cause in [
        ("compress", b"", model, pykvseq.FormatError, "empty"),
        ("compress", state[:50], model, pykvseq.FormatError, "truncated"),
        ("compress", state[:-1], model, pykvseq.FormatError, "truncated"),
        ("compress", overwritten(state, body_offset, b"\xff" * 8), model, pykvseq.FormatError, "damaged"),
        ("compress", state + b"junk!", model, pykvseq.FormatError, "damaged"),
        ("compress", overwritten(state, 4, struct.pack("<I", 3)), model, pykvseq.FormatError, "damaged"),
        ("compress", overwritten(state, 4, struct.pack("<I", 5)), model, pykvseq.FormatError, "version 5"),
        ("compress", b"Dear diary, today I", model, pykvseq.FormatError, "not a llama.cpp state"),
        ("compress", packed, model, pykvseq.FormatError, "not a llama.cpp state"),
        ("compress", state, small(), pykvseq.ModelError, "another shape"),
        ("compress", state, folder / "absent.gguf", pykvseq.ModelError, "absent.gguf: No such file"),
        ("compress", state, output, pykvseq.ModelError, "not a GGUF"),
        ("decompress", b"", model, pykvseq.FormatError, "empty"),
        ("decompress", packed[:-1], model, pykvseq.FormatError, "truncated"),
        ("decompress", overwritten(packed, 999, bytes([packed[999] ^ 1])), model, pykvseq.FormatError, "damaged"),
        ("decompress", state, model, pykvseq.FormatError, "not a .kvsq"),
        ("decompress", packed, requantized, pykvseq.ModelError, "another model"),
    ]:
        source.write_bytes(content)
        assert cause in refusal(command, source, "-m", weights, "-o", output)
        assert output.read_text() == "precious"
        assert set(folder.iterdir()) == {source, output}
        with pytest.raises(error, match=cause):
            getattr(pykvseq, command)(content, weights)

    source.write_bytes(packed)
    assert "nowhere/out: No such file" in refusal("decompress", source, "-m", model, "-o", folder / "nowhere" / "out")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(offset=st.integers(0, 400), junk=st.binary(min_size=1, max_size=4))
def test_a_state_with_any_header_is_refused_or_kept_exactly(short_state, model, offset, junk):
    changed = overwritten(short_state, offset, junk)
    try:
        packed = pykvseq.compress(changed, model, "lossless")
    except (pykvseq.FormatError, pykvseq.ModelError):
        assert changed != short_state
    else:
        assert pykvseq.decompress(packed, model) == changed
