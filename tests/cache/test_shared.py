"""The shared store, as a folder and on a real S3 server."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
import reference
from aiobotocore.httpsession import AIOHTTPSession
from llama_server import serving, wait_until
from support import ROOT, kvseq, load, prefilled, refusal, report, run

import pykvseq

WEED = shutil.which("weed", path=os.pathsep.join([str(ROOT / "build" / "tools" / "bin"), os.environ["PATH"]]))


def warm(model, prompt, shared, *flags):
    return report("warm", "-m", model, "-p", prompt, "--shared", shared, *flags)


def objects(shared, kind="*"):
    return sorted(shared.glob(f"*/{kind}/*"))


def published_tokens(shared):
    count = 0
    for path in objects(shared, "records"):
        header = reference.Bytes(path.read_bytes()[20 + 2 + 64 :])  # docs/format.md
        header.var(), header.var()
        count += len(header.tokens())
    return count


@pytest.fixture
def shared(tmp_path):
    return tmp_path / "shared"


@pytest.fixture
def elsewhere(tmp_path):
    """The flags of another machine's empty cache, a new one each time."""
    folders = (tmp_path / f"machine-{number}" for number in range(99))
    return lambda: ("--dir", next(folders))


def test_one_store_warms_and_an_empty_one_restores(profile, model, text, shared, elsewhere):
    warm(model, text(600), shared)
    expected = run(model, text(600), n=8)["text"]
    other = elsewhere()
    first = run(model, text(600), "--shared", shared, *other, n=8)
    assert (first["evaluated_tokens"], first["text"]) == (1, expected)
    assert [path.name for path in other[1].glob("profiles/*")] == [profile.name]
    assert report("cache", "verify", *other)["repairs"] == []
    assert run(model, text(600), *other)["evaluated_tokens"] == 1  # it is local now


def test_a_match_is_to_the_token_and_keeps_to_its_level_and_namespace(tiny, text, shared, elsewhere):
    model = tiny("llama")
    warm(model, text(700), shared)
    for prompt, flags, cached in [
        (text(900), [], 700),
        (text(300) + "☃" + text(400), [], 300),
        (text(40), [], 39),
        (text(700), ["--level", "compact"], 699),
        (text(700), ["--level", "lossless"], 0),
        (text(700), ["--namespace", "other"], 0),
    ]:
        assert run(model, prompt, "--shared", shared, *flags, *elsewhere())["cached_tokens"] == cached

    other = elsewhere()  # it has an opening of its own, with other bits
    run(model, text(100), *other)
    assert run(model, text(700), "--shared", shared, *other)["cached_tokens"] == 699


@pytest.mark.parametrize("family", ["gemma3", "lfm2", "mamba"])
def test_checkpoints_are_shared(tiny, text, shared, elsewhere, family):
    warm(tiny(family), text(300), shared, "--level", "lossless")
    expected = run(tiny(family), text(300), "--level", "lossless", n=6)["text"]
    again = run(tiny(family), text(300), "--shared", shared, "--level", "lossless", *elsewhere(), n=6)
    assert (again["cached_tokens"], again["text"]) == (299, expected)

    other = elsewhere()
    assert (
        report("cache", "pull", "-m", tiny(family), "-p", text(400), "--shared", shared, *other)["shared_tokens"] == 300
    )
    assert run(tiny(family), text(400), *other)["cached_tokens"] == 300


def test_only_what_is_chosen_is_published(tiny, text, shared):
    model = tiny("llama")
    run(model, text(200), "--shared", shared, n=20)
    assert not shared.exists()
    assert report("cache", "push", "-m", model, "-p", text(100), "--shared", shared)["tokens"] == 100
    assert published_tokens(shared) == 100  # though its chunk goes on
    assert not any(str(model).encode() in path.read_bytes() for path in objects(shared))
    assert report("cache", "push", "-m", model, "-p", text(100), "--shared", shared)["bytes_sent"] == 0

    secret, notice, bulletin = (
        ("-m", model, "-p", f"A {word}.\n{text(400)}") for word in ("secret", "notice", "bulletin")
    )
    for prompt in (secret, notice):
        kvseq("warm", *prompt, "--deltas")
    assert "delta" in refusal("cache", "push", *notice, "--deltas", "--shared", shared)
    assert published_tokens(shared) == 100
    assert report("warm", *bulletin, "--deltas", "--shared", shared)["published"]
    kvseq("warm", *notice, "--deltas", "--no-deltas")
    assert report("cache", "push", *notice, "--deltas", "--shared", shared)["tokens"] == 404


def test_the_umask_decides_who_may_read(tiny, text, shared):
    earlier = os.umask(0o002)
    try:
        warm(tiny("llama"), text(50), shared)
    finally:
        os.umask(earlier)
    assert {path.stat().st_mode & 0o777 for path in shared.rglob("*")} == {0o664, 0o775}


@pytest.mark.parametrize("kind", ["prefixes", "records"])
@pytest.mark.parametrize("damage", ["flipped", "empty", "hung"])
def test_a_damaged_or_hung_folder_is_a_miss(tiny, text, shared, elsewhere, kind, damage):
    model = tiny("llama")
    warm(model, text(300), shared)
    for path in objects(shared, kind):
        content = path.read_bytes()
        path.unlink()
        if damage == "hung":
            os.mkfifo(path)  # opening it blocks for ever
        else:
            path.write_bytes(content[:-9] + bytes([content[-9] ^ 1]) + content[-8:] if damage == "flipped" else b"")
    done = kvseq(
        "run",
        "-m",
        model,
        "-p",
        text(300),
        "-n",
        1,
        "--json",
        "--shared",
        shared,
        "--shared-timeout",
        0.5,
        *elsewhere(),
    )
    assert json.loads(done.stdout)["cached_tokens"] == 0
    assert ("in time" if damage == "hung" else "data") in done.stderr
    if damage != "hung":
        warm(model, text(300), shared)  # publishing again mends it
        assert run(model, text(300), "--shared", shared, *elsewhere())["cached_tokens"] == 299


def test_mistakes_are_named(tiny, text, shared):
    prompt = "-m", tiny("llama"), "-p", text(50)
    assert "--shared" in refusal("cache", "push", *prompt, status=2)
    assert "python -m pykvseq" in refusal("run", *prompt, "--shared", "s3://bucket", status=2)
    assert "not stored" in refusal("cache", "push", *prompt, "--shared", shared)
    assert "not a folder" in refusal("cache", "pull", *prompt, "--shared", shared / "absent" / "mount")
    with pytest.raises(pykvseq.ArgumentError, match="nonsense"):
        pykvseq.Store().pull("nonsense://place", tiny("llama"), text(50))


def test_the_server_restores_from_it(tiny, text, shared, elsewhere):
    warm(tiny("llama"), text(600), shared)
    with serving(tiny("llama"), "--kvseq-shared", shared, "--kvseq-dir", elsewhere()[1]) as server:
        assert server.complete(text(600))["prompt_n"] == 1


@pytest.fixture(scope="module")
def seaweed(tmp_path_factory):
    """A running S3 server, and the environment that leads to it alone."""
    if not WEED:
        pytest.skip("SeaweedFS is not installed: `make s3-server`")
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(8)]
        ports = [each.getsockname()[1] for each in sockets]
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    folder = tmp_path_factory.mktemp("seaweed")
    command = [WEED, "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}", "-s3.port.iceberg=0"]
    command += ["-master.volumeSizeLimitMB=64", "-master.telemetry=false", "-volume.max=0", "-volume.minFreeSpace=0"]
    command += [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
    with pytest.MonkeyPatch.context() as patch, (folder / "log").open("w") as log:
        for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
            patch.delenv(name)
        for name, value in {
            "ACCESS_KEY_ID": "test",
            "SECRET_ACCESS_KEY": "test",
            "ENDPOINT_URL": f"http://127.0.0.1:{ports[0]}",
            "DEFAULT_REGION": "us-east-1",
            "EC2_METADATA_DISABLED": "true",
            "CONFIG_FILE": os.devnull,
        }.items():
            patch.setenv(f"AWS_{name}", value)
        with subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process:
            try:

                def is_listening():
                    assert process.poll() is None, (folder / "log").read_text()
                    with socket.socket() as probe:
                        return probe.connect_ex(("127.0.0.1", ports[0])) == 0

                wait_until(is_listening)
                fsspec.filesystem("s3").mkdir("team")
                yield process
            finally:
                process.kill()


@pytest.fixture
def url(seaweed, tmp_path):
    return f"s3://team/{tmp_path.name}"


def module(*words):
    done = subprocess.run([sys.executable, "-m", "pykvseq", *map(str, words)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def evaluated_from(url, model, prompt, folder, **options):
    llm = load(model)
    with pykvseq.attach(llm, folder, shared=url, **options):
        return prefilled(llm, prompt)


def test_s3_from_the_command_and_from_python(profile, model, text, url, elsewhere, tmp_path):
    (tmp_path / "prompt").write_bytes(text(300).replace("\n", "\r\n").encode("utf-16"))
    run(model, text(300))
    assert module("push", url, "-m", model, "-f", tmp_path / "prompt")["tokens"] == 300
    other = elsewhere()
    assert module("pull", url, "-m", model, "-p", text(300), *other)["shared_tokens"] == 300
    assert run(model, text(300), *other)["evaluated_tokens"] == 1
    assert evaluated_from(url, model, text(300), elsewhere()[1]) == 1


@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_two_writers_race(request, tiny, text, shared, elsewhere, kind):
    model, target = tiny("llama"), request.getfixturevalue("url") if kind == "s3" else shared
    writers = [(elsewhere(), text(900) + ending * 40) for ending in (" a", " b")]
    for (place, prompt), flash in zip(writers, ("on", "off"), strict=True):  # so that their bits differ
        run(model, prompt, "-fa", flash, *place)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda writer: module("push", target, "-m", model, "-p", writer[1], *writer[0]), writers))
    for _, prompt in writers:
        folder = elsewhere()[1]
        assert evaluated_from(target, model, prompt, folder) == 1
        assert pykvseq.Store(folder).verify()["repairs"] == []


def test_a_stopped_or_corrupt_s3_server_is_a_miss(seaweed, url, tiny, text, elsewhere, caplog):
    model = tiny("llama")
    run(model, text(300))
    pykvseq.Store().push(url, model=model, prompt=text(300))

    seaweed.send_signal(signal.SIGSTOP)  # it accepts connections, and never answers
    os.waitpid(seaweed.pid, os.WUNTRACED)
    try:
        assert evaluated_from(url, model, text(300), elsewhere()[1], shared_timeout=0.5) == 300
        with pytest.raises(pykvseq.StorageError, match="in time"):
            pykvseq.Store().push(url, model=model, prompt=text(300), shared_timeout=0.5)
    finally:
        seaweed.send_signal(signal.SIGCONT)
    assert "in time" in caplog.text
    assert evaluated_from(url, model, text(300), elsewhere()[1]) == 1

    files = fsspec.filesystem("s3")
    for path in files.glob(f"{url}/*/records/*"):
        files.pipe_file(path, files.cat_file(path)[::-1])
    assert evaluated_from(url, model, text(300), elsewhere()[1]) == 300
    assert "not what its name says" in caplog.text


def test_a_slow_store_gives_what_arrives_in_time_and_then_rests(tiny, text, elsewhere, monkeypatch):
    model, url, asked = tiny("llama"), "memory://slow", []
    run(model, text(3000))
    pykvseq.Store().push(url, model=model, prompt=text(3000))
    read = fsspec.get_filesystem_class("memory").cat_file

    def cat_file(self, path):
        asked.append(path)
        if sum("records" in name for name in asked) > 8:
            time.sleep(60)
        return read(self, path)

    monkeypatch.setattr(fsspec.get_filesystem_class("memory"), "cat_file", cat_file)
    llm = load(model, n_ctx=4096)
    with pykvseq.attach(llm, elsewhere()[1], shared=url, shared_timeout=3):
        assert prefilled(llm, text(3000)) == 3000 - 8 * 256
        asked.clear()
        prefilled(llm, text(100, 5000))
    assert asked == []


def test_a_closed_port_is_named(seaweed, url, tiny, text, monkeypatch):
    with socket.socket() as closed:  # ours, and bound, but not listening
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        words = "pull", url, "-m", tiny("llama"), "-p", text(50), "--shared-timeout", "2"
        done = subprocess.run([sys.executable, "-m", "pykvseq", *words], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (1, "")
    assert "pykvseq: the shared store: " in done.stderr


def test_a_missing_bucket_is_named_and_an_empty_one_is_not(url, tiny, text, elsewhere, caplog):
    fsspec.filesystem("s3").mkdir("empty")
    for empty in ("s3://empty", f"{url}/not/yet"):
        assert evaluated_from(empty, tiny("llama"), text(100), elsewhere()[1]) == 100
    assert "not fetched" not in caplog.text
    assert evaluated_from("s3://no-such-bucket/kv", tiny("llama"), text(100), elsewhere()[1]) == 100
    assert "the bucket no-such-bucket does not exist" in caplog.text


def test_a_miss_in_s3_is_one_request_and_so_is_a_hit(url, tiny, text, elsewhere, monkeypatch):
    model, sent, send = tiny("llama"), [], AIOHTTPSession.send

    def send_and_note(self, request):
        sent.append((request.method, request.url))
        return send(self, request)

    monkeypatch.setattr(AIOHTTPSession, "send", send_and_note)
    assert evaluated_from(url, model, text(300), elsewhere()[1], level="lossless") == 300
    assert [method for method, _ in sent] == ["GET"]

    run(model, text(300), "--level", "lossless")
    pykvseq.Store().push(url, model=model, prompt=text(300), level="lossless")
    sent.clear()
    assert evaluated_from(url, model, text(300), elsewhere()[1], level="lossless") == 1
    assert {method for method, _ in sent} == {"GET"}
    assert len(sent) == len(set(sent))
