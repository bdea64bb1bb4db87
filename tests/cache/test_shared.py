"""What one machine publishes, another restores, through a folder or a real S3 server. Any trouble there is a miss."""

import asyncio
import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from aiobotocore.httpsession import AIOHTTPSession
from llama_server import serving, wait_until
from support import s3
from support.command import LOSSLESS, USAGE_ERROR, kvseq, refusal, report, restored, restored_and_warnings, run, start
from support.llama import load, prefilled
from support.marks import in_full
from support.processes import interpreter
from support.records import Record

import pykvseq


@pytest.fixture
def shared(tmp_path):
    """A shared store's folder, which does not exist yet."""
    return tmp_path / "shared"


@pytest.fixture
def new_machine(tmp_path):
    """new_machine() is the folder of another machine's empty cache."""
    numbers = itertools.count()
    return lambda: tmp_path / f"machine-{next(numbers)}"


@pytest.fixture(scope="module")
def s3_server(tmp_path_factory):
    if not s3.PROGRAM:
        pytest.skip("SeaweedFS is not installed: `make s3-server`")
    with s3.running(tmp_path_factory.mktemp("seaweed"), bucket="team") as process:
        yield process


@pytest.fixture
def url(s3_server, tmp_path):
    """A shared store of this test's own on the S3 server."""
    return f"s3://team/{tmp_path.name}"


def publish(model, prompt, shared, *flags):
    return report("warm", "-m", model, "-p", prompt, "--shared", shared, *flags)


def objects(shared, kind="*"):
    return sorted(shared.glob(f"*/{kind}/*"))


def published_tokens(shared):
    return sum(len(Record(path).tokens) for path in objects(shared, "records"))


def pykvseq_command(*words):
    return json.loads(interpreter("-m", "pykvseq", *words).stdout)


def python_evaluates(model, prompt, folder, shared, **options):
    llm = load(model)
    with pykvseq.attach(llm, folder, shared=shared, **options):
        return prefilled(llm, prompt)


def test_one_store_warms_and_an_empty_one_restores(any_profile, any_model, text, shared, new_machine):
    publish(any_model, text(300), shared)
    expected = run(any_model, text(300), n=8)["text"]

    other = new_machine()
    first = run(any_model, text(300), "--shared", shared, "--dir", other, n=8)
    assert first["evaluated_tokens"] == 1
    assert first["text"] == expected
    assert [path.name for path in other.glob("profiles/**/*.gguf")] == [any_profile.name]
    assert report("cache", "verify", "--dir", other)["repairs"] == []
    assert run(any_model, text(300), "--dir", other)["evaluated_tokens"] == 1  # it is local now


def test_a_match_is_to_the_token_and_keeps_to_its_level_and_namespace(tiny, text, shared, new_machine):
    def fetched(prompt, *flags):
        return restored(tiny(), prompt, "--shared", shared, "--dir", new_machine(), *flags)

    publish(tiny(), text(700), shared)
    assert fetched(text(900)) == 700
    assert fetched(text(300) + "☃" + text(400)) == 300
    assert fetched(text(40)) == 39
    assert fetched(text(700), "--level", "compact") == 699
    assert fetched(text(700), *LOSSLESS) == 0
    assert fetched(text(700), "--namespace", "other") == 0

    # This machine has the opening already, with other bits.
    other = new_machine()
    run(tiny(), text(100), "--dir", other)
    assert restored(tiny(), text(700), "--shared", shared, "--dir", other) == 699


@pytest.mark.parametrize("family", ["gemma3", "lfm2", "mamba"])
def test_checkpoints_are_shared(tiny, text, shared, new_machine, family):
    model = tiny(family)
    publish(model, text(300), shared, *LOSSLESS)
    expected = run(model, text(300), *LOSSLESS, n=6)["text"]
    again = run(model, text(300), *LOSSLESS, "--shared", shared, "--dir", new_machine(), n=6)
    assert again["cached_tokens"] == 299
    assert again["text"] == expected

    other = new_machine()
    pulled = report("cache", "pull", "-m", model, "-p", text(400), "--shared", shared, "--dir", other)
    assert pulled["shared_tokens"] == 300
    assert restored(model, text(400), "--dir", other) == 300


def test_only_what_is_chosen_is_published(tiny, text, shared):
    model = tiny()
    run(model, text(200), "--shared", shared, n=20)
    assert not shared.exists()

    push = "cache", "push", "-m", model, "--shared", shared
    assert report(*push, "-p", text(100))["tokens"] == 100
    assert published_tokens(shared) == 100  # though its chunk goes on
    assert not any(bytes(model) in path.read_bytes() for path in objects(shared))
    assert report(*push, "-p", text(100))["bytes_sent"] == 0

    # A delta would need its reference, which was not chosen.
    secret, notice, bulletin = (f"A {word}.\n{text(400)}" for word in ("secret", "notice", "bulletin"))
    kvseq("warm", "-m", model, "-p", secret, "--deltas")
    kvseq("warm", "-m", model, "-p", notice, "--deltas")
    assert "delta" in refusal(*push, "-p", notice, "--deltas")
    assert published_tokens(shared) == 100
    assert publish(model, bulletin, shared, "--deltas")["published"]
    kvseq("warm", "-m", model, "-p", notice, "--deltas", "--no-deltas")
    assert report(*push, "-p", notice, "--deltas")["tokens"] == 404


def test_the_umask_decides_who_may_read(tiny, text, shared):
    model = tiny()
    earlier = os.umask(0o002)
    try:
        publish(model, text(50), shared)
    finally:
        os.umask(earlier)
    assert {path.stat().st_mode & 0o777 for path in shared.rglob("*")} == {0o664, 0o775}


@pytest.mark.parametrize("kind", ["prefixes", "records"])
@pytest.mark.parametrize("damage", ["flipped", "empty", "hung"])
def test_a_damaged_or_hung_folder_is_a_miss(tiny, text, shared, new_machine, kind, damage):
    publish(tiny(), text(300), shared)
    for path in objects(shared, kind):
        content = bytearray(path.read_bytes())
        path.unlink()
        if damage == "flipped":
            content[-9] ^= 1
            path.write_bytes(content)
        elif damage == "empty":
            path.touch()
        else:
            os.mkfifo(path)  # opening it blocks for ever

    timeout = 0.5 if damage == "hung" else 60
    flags = "--shared", shared, "--shared-timeout", timeout, "--dir", new_machine()
    n_restored, warnings = restored_and_warnings(tiny(), text(300), *flags)
    assert n_restored == 0
    if damage == "hung":
        assert "in time" in warnings
    else:
        assert "data" in warnings
        publish(tiny(), text(300), shared)  # publishing again mends it
        assert restored(tiny(), text(300), "--shared", shared, "--dir", new_machine()) == 299


def test_mistakes_are_named(tiny, text, shared):
    words = "-m", tiny(), "-p", text(50)
    assert "--shared" in refusal("cache", "push", *words, status=USAGE_ERROR)
    assert "python -m pykvseq" in refusal("run", *words, "--shared", "s3://bucket", status=USAGE_ERROR)
    assert "not stored" in refusal("cache", "push", *words, "--shared", shared)
    assert "not a folder" in refusal("cache", "pull", *words, "--shared", shared / "absent" / "mount")
    with pytest.raises(pykvseq.ArgumentError, match="nonsense"):
        pykvseq.Store().pull("nonsense://place", tiny(), text(50))


def test_the_server_restores_from_it(tiny, text, shared, new_machine):
    publish(tiny(), text(600), shared)
    with serving(tiny(), "--kvseq-shared", shared, "--kvseq-dir", new_machine()) as server:
        assert server.complete(text(600))["prompt_n"] == 1


def test_a_slow_store_gives_what_arrives_in_time_and_is_then_left_alone(tiny, text, new_machine, monkeypatch):
    url = "memory://slow"
    n_records_in_time = 8
    run(tiny(), text(3000))
    pykvseq.Store().push(url, model=tiny(), prompt=text(3000))

    file_system = fsspec.get_filesystem_class("memory")
    cat_file = file_system.cat_file
    asked = []
    lock = threading.Lock()
    test_is_over = threading.Event()

    def cat_file_then_hang(self, path):
        with lock:
            asked.append(path)
            is_late = sum("records" in name for name in asked) > n_records_in_time
        if is_late:
            test_is_over.wait(60)
        return cat_file(self, path)

    monkeypatch.setattr(file_system, "cat_file", cat_file_then_hang)
    llm = load(tiny(), n_ctx=4096)
    with pykvseq.attach(llm, new_machine(), shared=url, shared_timeout=3):
        assert prefilled(llm, text(3000)) == 3000 - n_records_in_time * 256
        asked.clear()
        prefilled(llm, text(100, 5000))
    test_is_over.set()
    assert asked == []


@contextlib.contextmanager
def push_held_in_a_folder(disk, shared, model, prompt, folder):
    """Push a prompt, and hold the push from just before its first manifest until the context is left."""
    words = "cache", "push", "-m", model, "-p", prompt, "--shared", shared, "--dir", folder
    with contextlib.ExitStack() as rule:
        rule.enter_context(disk.hanging("sync", "prefixes"))
        with start(*words, stdout=subprocess.DEVNULL) as process:
            try:
                wait_until(lambda: objects(shared, "prefixes"))  # a temporary file
                yield
                assert process.poll() is None
            finally:
                rule.close()
    assert process.returncode == 0


@contextlib.contextmanager
def push_held_in_s3(url, model, prompt, folder):
    """Push a prompt, and hold the push from just before its first manifest until the context is left."""
    send = AIOHTTPSession.send
    is_held = threading.Event()
    is_released = threading.Event()

    async def hold_manifests(self, request):
        if request.method == "PUT" and "/prefixes/" in request.url:
            is_held.set()
            while not is_released.is_set():
                await asyncio.sleep(0.01)
        return await send(self, request)

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor() as pool:
        patch.setattr(AIOHTTPSession, "send", hold_manifests)
        push = pool.submit(pykvseq.Store(folder).push, url, model=model, prompt=prompt)
        try:
            assert is_held.wait(120)
            yield
            assert not push.done()
        finally:
            is_released.set()
        push.result()


@pytest.mark.parametrize("kind", ["folder", *in_full("s3")])
def test_two_writers_race(request, tiny, text, new_machine, kind):
    """One writer stops between its records and its manifests, while the other publishes the same opening."""
    model = tiny()
    slow_prompt, slow_folder = text(900) + " a" * 40, new_machine()
    quick_prompt, quick_folder = text(900) + " b" * 40, new_machine()
    run(model, slow_prompt, "-fa", "on", "--dir", slow_folder)
    run(model, quick_prompt, "-fa", "off", "--dir", quick_folder)  # so that their bits differ

    if kind == "folder":
        target = request.getfixturevalue("shared")
        slow_push = push_held_in_a_folder(request.getfixturevalue("disk"), target, model, slow_prompt, slow_folder)
    else:
        target = request.getfixturevalue("url")
        slow_push = push_held_in_s3(target, model, slow_prompt, slow_folder)
    with slow_push:
        quick_push = "push", target, "-m", model, "-p", quick_prompt, "--dir", quick_folder
        interpreter("-m", "pykvseq", *quick_push, env={"LD_PRELOAD": ""})
        assert python_evaluates(model, slow_prompt, new_machine(), target) == 40  # its own end is not there yet

    for prompt in (slow_prompt, quick_prompt):
        folder = new_machine()
        assert python_evaluates(model, prompt, folder, target) == 1
        assert pykvseq.Store(folder).verify()["repairs"] == []


def test_s3_from_the_command_and_from_python(url, tiny, text, new_machine, tmp_path):
    model = tiny()
    report("calibrate", "-m", model, "-c", 512, "--tokens", 512)  # so that a profile must travel too
    run(model, text(300))
    (tmp_path / "prompt").write_bytes(text(300).replace("\n", "\r\n").encode("utf-16"))
    assert pykvseq_command("push", url, "-m", model, "-f", tmp_path / "prompt")["tokens"] == 300

    other = new_machine()
    assert pykvseq_command("pull", url, "-m", model, "-p", text(300), "--dir", other)["shared_tokens"] == 300
    assert len(list(other.glob("profiles/**/*.gguf"))) == 1
    assert run(model, text(300), "--dir", other)["evaluated_tokens"] == 1
    assert python_evaluates(model, text(300), new_machine(), url) == 1


def test_a_stopped_or_corrupt_s3_server_is_a_miss(s3_server, url, tiny, text, new_machine, caplog):
    model = tiny()
    run(model, text(300))
    pykvseq.Store().push(url, model=model, prompt=text(300))

    s3_server.send_signal(signal.SIGSTOP)  # it accepts connections, and never answers
    os.waitpid(s3_server.pid, os.WUNTRACED)
    try:
        assert python_evaluates(model, text(300), new_machine(), url, shared_timeout=0.5) == 300
        with pytest.raises(pykvseq.StorageError, match="in time"):
            pykvseq.Store().push(url, model=model, prompt=text(300), shared_timeout=0.5)
    finally:
        s3_server.send_signal(signal.SIGCONT)
    assert "in time" in caplog.text
    assert python_evaluates(model, text(300), new_machine(), url) == 1

    files = fsspec.filesystem("s3")
    for path in files.glob(f"{url}/*/records/*"):
        files.pipe_file(path, files.cat_file(path)[::-1])
    assert python_evaluates(model, text(300), new_machine(), url) == 300
    assert "not what its name says" in caplog.text


def test_a_closed_port_is_named(url, tiny, text, tmp_path, monkeypatch):
    with socket.socket() as closed:  # ours, and bound, but not listening
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        command = [sys.executable, "-m", "pykvseq", "pull", url, "-m", tiny(), "-p", text(50), "--shared-timeout", "2"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert done.stdout == ""
    assert "pykvseq: the shared store: " in done.stderr


def test_a_missing_bucket_is_named_and_an_empty_one_is_not(url, tiny, text, new_machine, caplog):
    fsspec.filesystem("s3").mkdir("empty")
    for empty in ("s3://empty", f"{url}/not/yet"):
        assert python_evaluates(tiny(), text(100), new_machine(), empty) == 100
    assert "not fetched" not in caplog.text
    assert python_evaluates(tiny(), text(100), new_machine(), "s3://no-such-bucket/kv") == 100
    assert "the bucket no-such-bucket does not exist" in caplog.text


def test_a_miss_in_s3_is_one_request_and_so_is_a_hit(url, tiny, text, new_machine, monkeypatch):
    """A hit, that is, takes one request for each object."""
    send = AIOHTTPSession.send
    sent = []

    def note_and_send(self, request):
        sent.append((request.method, request.url))
        return send(self, request)

    monkeypatch.setattr(AIOHTTPSession, "send", note_and_send)
    assert python_evaluates(tiny(), text(300), new_machine(), url, level="lossless") == 300
    assert [method for method, _ in sent] == ["GET"]

    run(tiny(), text(300), *LOSSLESS)
    pykvseq.Store().push(url, model=tiny(), prompt=text(300), level="lossless")
    sent.clear()
    assert python_evaluates(tiny(), text(300), new_machine(), url, level="lossless") == 1
    assert {method for method, _ in sent} == {"GET"}
    assert len(sent) == len(set(sent))
