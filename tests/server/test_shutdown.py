"""llama-server flushes its saves when it sleeps or gets SIGTERM, and SIGKILL in a save costs only that save."""

import signal

from llama_server import serving, wait_until
from support.builds import shared_library
from support.command import report, restored
from support.marks import needs_linux
from support.server import LOSSLESS_SERVER
from support.store import change_marker, stored_tokens


def test_sleep_and_sigterm_flush(model, text):
    with serving(model, "--sleep-idle-seconds", 1) as server:
        server.complete(text(100))
        wait_until(lambda: "entering sleeping state" in server.log)
        assert server.complete(text(100))["prompt_n"] == 1
        with server.stream(text(150, 3000), 3000) as stream:
            next(stream)
            server.process.terminate()
            wait_until(lambda: stored_tokens() >= 250)  # though the open stream keeps the process alive
        assert server.process.wait(60) == 0
    assert restored(model, text(150, 3000)) == 149


# Once the file CUE exists, the main loop gets SIGTERM as it is about to wait, when it holds the lock on its queue.
INTERRUPTER = """
#include <dlfcn.h>
#include <signal.h>
#include <unistd.h>

typedef int Wait(void *, void *, int, void *);

int pthread_cond_clockwait(void *condition, void *mutex, int clock, void *until) {
    if (gettid() == getpid() && unlink(CUE) == 0) {
        raise(SIGTERM);
    }
    Wait *real = dlsym(RTLD_NEXT, "pthread_cond_clockwait");
    return real(condition, mutex, clock, until);
}
"""


@needs_linux
def test_sigterm_while_the_queue_is_locked_still_flushes(tiny, text, tmp_path, monkeypatch):
    library = tmp_path / "interrupter.so"
    cue = tmp_path / "cue"
    shared_library(library, INTERRUPTER, "-D_GNU_SOURCE", f'-DCUE="{cue}"')
    monkeypatch.setenv("LD_PRELOAD", str(library))
    with serving(tiny()) as server:
        server.complete(text(200))
        cue.touch()
        assert server.process.wait(30) == 0
    assert stored_tokens() >= 200


def test_the_store_is_intact_after_sigkill_in_a_save(any_model, text, store, disk):
    def temporary_files():
        return list(store.glob("store/2/*tmp-*"))

    with serving(any_model, *LOSSLESS_SERVER) as server:
        server.complete(text(300))
        expected = server.complete(text(300), 8)["text"]
    n_stored = stored_tokens()

    with serving(any_model, *LOSSLESS_SERVER) as server:
        server.complete(text(300))  # whatever else a new server writes is then out of the way
        wait_until(lambda: report("cache", "stats")["hits"] >= 1 and not change_marker(store).exists())
        with disk.hanging("sync", "tmp-"):
            server.complete(text(800))
            wait_until(temporary_files)
            server.process.kill()
            assert server.process.wait() == -signal.SIGKILL
    assert change_marker(store).exists()
    assert temporary_files() != []
    assert stored_tokens() == n_stored

    # Nothing has repaired the store. The next server uses it as it is, and its first change clears up.
    with serving(any_model, *LOSSLESS_SERVER) as server:
        again = server.complete(text(300), 8)
        assert again["prompt_n"] == 1
        assert again["text"] == expected
        server.complete(text(800))
    assert not change_marker(store).exists()
    assert temporary_files() == []
    assert report("cache", "verify")["repairs"] == []
    assert restored(any_model, text(800)) == 799
