"""A disk that fails, stalls or is full, for the processes that a test starts; and records changed by hand."""

import contextlib
import fcntl
from pathlib import Path

import reference
import xxhash

# The file RULE holds "CALL NUMBER PART". That call, on paths that contain PART, fails with the number as errno. With 0
# it hangs until the file is removed, with -1 it is logged to RULE.log, and with less it takes that many milliseconds.
# For statvfs the number is the free bytes.
INTERPOSER = r"""
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <unistd.h>

static int applies(const char *call, const char *path, long *number) {
    char rule[512] = "", name[32], part[400];
    int file = syscall(SYS_openat, AT_FDCWD, getenv("RULE"), O_RDONLY);
    if (file < 0) return 0;
    long size = read(file, rule, sizeof rule - 1);
    close(file);
    return size > 0 && sscanf(rule, "%31s %ld %399s", name, number, part) == 3 && !strcmp(name, call) &&
           strstr(path, part);
}

static int fails(const char *call, const char *path) {
    long number;
    char log[512];
    while (applies(call, path, &number)) {
        if (number > 0) return errno = number;
        if (number == 0) {
            usleep(5000);
            continue;
        }
        if (number < -1) return usleep(-1000 * number);
        snprintf(log, sizeof log, "%s.log", getenv("RULE"));
        int file = syscall(SYS_openat, AT_FDCWD, log, O_WRONLY | O_APPEND | O_CREAT, 0600);
        dprintf(file, "%s\n", path);
        close(file);
        break;
    }
    return 0;
}

static int fails_on(const char *call, int file) {
    char link[64], path[512] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    return readlink(link, path, sizeof path - 1) > 0 && fails(call, path);
}

int open(const char *path, int flags, ...) {
    va_list more;
    va_start(more, flags);
    int mode = va_arg(more, int);
    va_end(more);
    return fails("open", path) ? -1 : syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}
int open64(const char *, int, ...) __attribute__((alias("open")));

ssize_t pread(int file, void *to, size_t size, off_t at) {
    if (at + size > 4096 && fails_on("read-far", file)) return -1;
    return fails_on("read", file) ? -1 : syscall(SYS_pread64, file, to, size, at);
}
ssize_t pread64(int, void *, size_t, off_t) __attribute__((alias("pread")));

int fsync(int file) { return fails_on("sync", file) ? -1 : 0; }
int fdatasync(int) __attribute__((alias("fsync")));

int statvfs(const char *path, struct statvfs *result) {
    long bytes;
    int status = ((int (*)(const char *, struct statvfs *))dlsym(RTLD_NEXT, "statvfs"))(path, result);
    if (applies("statvfs", path, &bytes)) result->f_bavail = result->f_bfree = bytes / result->f_frsize;
    return status;
}
"""


class Disk:
    def __init__(self, rule):
        self.rule = Path(rule)

    @contextlib.contextmanager
    def _under(self, call, number, part):
        self.rule.write_text(f"{call} {number} {part}")
        try:
            yield
        finally:
            self.rule.unlink()

    def failing(self, call, error, part):
        return self._under(call, error, part)

    def hanging(self, call, part):
        return self._under(call, 0, part)

    def slow(self, call, milliseconds, part):
        return self._under(call, -milliseconds, part)

    def with_free(self, count):
        return self._under("statvfs", int(count), "/")

    @contextlib.contextmanager
    def opened(self, part):
        """Yield a list, which on leaving has a path for each time that one was opened."""
        log, paths = Path(f"{self.rule}.log"), []
        log.write_text("")
        with self._under("open", -1, part):
            yield paths
        paths += log.read_text().splitlines()


@contextlib.contextmanager
def locked(store):
    """Hold the writers' lock, as a suspended process would."""
    (store / "store").mkdir(parents=True, exist_ok=True)
    with (store / "store" / "kvseq.lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def contents(store):
    """The records, pins and profiles."""
    return {path: path.read_bytes() for path in store.rglob("*") if path.suffix in (".rec", ".pin", ".gguf")}


def _var(number):
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + _var(number // 128)


class Record:
    """As docs/format.md describes it."""

    ROOT, CHUNK, CHECKPOINT, CONVERSATION = 0, 1, 2, 4

    def __init__(self, path):
        self.path, content = path, path.read_bytes()
        self.version = int.from_bytes(content[4:8], "little")
        header = reference.Bytes(content[20:])
        self.kind = header.take(66)[0]
        self.begin, _, self.tokens = header.var(), header.var(), header.tokens()
        self._fields = content[20 : 20 + header.at]
        header.var(), header.take(8)
        self.payload = header.rest()

    def write(self):
        """With the right length and checksums."""

        def checksum(content):
            return xxhash.xxh3_64_intdigest(content).to_bytes(8, "little")

        header = self._fields + _var(len(self.payload)) + checksum(self.payload)
        numbers = self.version.to_bytes(4, "little") + len(header).to_bytes(4, "little")
        self.path.write_bytes(b"KVSR" + numbers + checksum(header) + header + self.payload)


def stored(store, kind=Record.CHUNK):
    """The records of that kind, by position."""
    found = (Record(path) for path in store.glob("store/*.rec"))
    return sorted((record for record in found if record.kind == kind), key=lambda record: record.begin)
