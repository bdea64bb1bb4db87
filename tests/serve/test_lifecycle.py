"""`kvseq serve` starts, stops and fails cleanly, and its llama-server is its alone."""

import os
import signal
import socket
import stat
from pathlib import Path

import openai
import pytest
from llama_server import free_port, proxying, wait_until
from support.command import USAGE_ERROR, kvseq
from support.marks import needs_linux
from support.stock import child_of, is_running, said
from support.store import stored_tokens

ENDLESS = {"n": 16000, "logit_bias": [[" jam", 100]]}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_a_signal_saves_even_a_running_request_and_leaves_nothing(program, tiny, text, number):
    with proxying(program, tiny(), "-c", 16384) as server, server.stream(text(200), **ENDLESS) as stream:
        next(stream)
        child, folder = child_of(server)
        server.process.send_signal(number)
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log
    assert stored_tokens() >= 200
    assert not is_running(child)
    assert not folder.exists()


@pytest.mark.full
def test_a_server_that_hangs_is_killed_in_time(usual, tiny, text):
    with proxying(usual, tiny()) as server:
        server.complete(text(100))
        child, folder = child_of(server)
        os.kill(child, signal.SIGSTOP)
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert any("did not save its slots in time" in line for line in said(server))
    assert not is_running(child)
    assert not folder.exists()


def test_after_sigkill_the_child_ends_and_its_files_go(usual, tiny):
    with proxying(usual, tiny()) as server:
        child, folder = child_of(server)
        server.process.kill()
    wait_until(lambda: not is_running(child) and not folder.exists(), seconds=30)


def test_the_next_start_removes_a_folder_that_a_power_cut_left(usual, tiny):
    with proxying(usual, tiny()) as first:
        in_use = child_of(first)[1]
        abandoned = in_use.with_name(f"{in_use.name}-abandoned")
        (abandoned / "slots").mkdir(parents=True)
        with proxying(usual, tiny()):
            assert not abandoned.exists()
            assert in_use.exists()


def test_if_the_child_dies_clients_are_told_and_serve_fails(usual, tiny, text):
    with proxying(usual, tiny(), "-c", 16384, status=1) as server:
        with server.stream(text(50), **ENDLESS) as stream:
            next(stream)
            child, folder = child_of(server)
            os.kill(child, signal.SIGKILL)
            with pytest.raises(openai.APIError, match="llama-server ended before it had answered"):
                list(stream)
        assert server.process.wait(30) == 1
        before, last_lines = server.log.split("kvseq: llama-server was ended by signal 9. Its last lines were:\n")
        assert last_lines.splitlines()[-1].strip() in before
        assert "Traceback" not in server.log
    assert not folder.exists()


@needs_linux
def test_only_this_user_can_reach_the_child_or_its_files(program, tiny, text, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_HOST", "127.0.0.1")
    monkeypatch.setenv("LLAMA_ARG_PORT", str(free_port()))
    with proxying(program, tiny()) as server:
        child, folder = child_of(server)
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        descriptors = {str(path.readlink()) for path in Path(f"/proc/{child}/fd").iterdir()}
        tables = [path.read_text() for path in Path("/proc/net").glob("tcp*")]
        network_sockets = {f"socket:[{row.split()[9]}]" for table in tables for row in table.splitlines()[1:]}
        assert any(name.startswith("socket:") for name in descriptors)
        assert not descriptors & network_sockets


def test_the_help_says_what_is_passed_on():
    assert "serve" in kvseq("--help").stdout
    text = kvseq("serve", "--help").stdout
    assert "passed on to llama-server" in text
    assert "--shared" in text


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--level", "best"], "best"),
        (["--max-size", "big"], "big"),
        (["--port", "http"], "not a number"),
        (["--slot-save-path", "/no/such/folder"], "is not a folder"),
    ],
)
def test_a_bad_flag_of_its_own_is_a_usage_error(flags, cause):
    assert cause in kvseq("serve", "-m", "model.gguf", *flags, status=USAGE_ERROR).stderr


def test_what_keeps_it_from_starting_is_named(usual, small, tmp_path):
    def failure(*flags, program=usual):
        return kvseq("serve", "--llama-server", program, "--port", free_port(), *flags, status=1).stderr

    assert "brew install llama.cpp" in failure("-m", small(), program=tmp_path / "missing")
    assert "--no-such-flag" in failure("-m", small(), "--no-such-flag").split("Its last lines were")[1]
    assert "missing.gguf" in failure("-m", tmp_path / "missing.gguf").split("Its last lines were")[1]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen on 127.0.0.1" in failure("-m", small(), "--port", taken.getsockname()[1])


def test_a_store_that_cannot_be_written_costs_only_the_cache(usual, tiny, text, tmp_path):
    (tmp_path / "file").touch()
    with proxying(usual, tiny(), "--dir", tmp_path / "file" / "cache") as server:
        assert [server.complete(text(100))["prompt_n"] for _ in range(2)] == [100, 1]
        assert any("not usable" in line for line in said(server))
