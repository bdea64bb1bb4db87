// Preloaded by test_fault_sweep.py. It numbers the file operations under one folder, and makes one of them fail.
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

enum { MOST_CALLS = 8192, PATH_BYTES = 512 };

static char folder[PATH_BYTES], calls[MOST_CALLS][PATH_BYTES];
static atomic_int is_armed, n_calls;
static int failing, error;

// Call number `nth` fails with that errno. With a negative one, so does each later call of that name on that path.
// With 0 the process is killed instead.
void sweep_arm(const char *under, int nth, int with) {
    snprintf(folder, sizeof folder, "%s", under);
    failing = nth, error = with, n_calls = 0, is_armed = 1;
}

int sweep_disarm(void) {
    is_armed = 0;
    return n_calls;
}

const char *sweep_call(int nth) { return calls[nth]; }

static int at_path(const char *call, const char *path) {
    if (!is_armed || strncmp(path, folder, strlen(folder)) != 0) {
        return 0;
    }
    const int nth = n_calls++;
    snprintf(calls[nth % MOST_CALLS], PATH_BYTES, "%s .%s", call, path + strlen(folder));
    const int lasts = error < 0 && nth > failing && strcmp(calls[nth % MOST_CALLS], calls[failing]) == 0;
    if (nth != failing && !lasts) {
        return 0;
    }
    if (error == 0) {
        raise(SIGKILL);
    }
    return errno = abs(error);
}

static int at_file(const char *call, int file) {
    char link[64], path[PATH_BYTES] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    return is_armed && readlink(link, path, sizeof path - 1) > 0 ? at_path(call, path) : 0;
}

#define REAL(name)                                                                                                     \
    ({                                                                                                                 \
        static __typeof(name) *_Atomic real;                                                                           \
        real ? real : (real = dlsym(RTLD_NEXT, #name));                                                                \
    })
#define WRAP(type, name, parameters, at, target, ...)                                                                  \
    type name parameters { return at(#name, target) ? -1 : REAL(name)(__VA_ARGS__); }
#define ALSO_64(name) extern __typeof(name) name##_64 __asm__(#name "64") __attribute__((alias(#name)));
#define ARGUMENT_AFTER(last, type)                                                                                     \
    ({                                                                                                                 \
        va_list more;                                                                                                  \
        va_start(more, last);                                                                                          \
        type argument = va_arg(more, type);                                                                            \
        va_end(more);                                                                                                  \
        argument;                                                                                                      \
    })

// clang-format off
WRAP(int, open, (const char *path, int flags, ...), at_path, path, path, flags, ARGUMENT_AFTER(flags, int))
WRAP(int, openat, (int at, const char *path, int flags, ...), at_path, path, at, path, flags, ARGUMENT_AFTER(flags, int))
WRAP(int, access, (const char *path, int mode), at_path, path, path, mode)
WRAP(int, stat, (const char *path, struct stat *to), at_path, path, path, to)
WRAP(int, lstat, (const char *path, struct stat *to), at_path, path, path, to)
WRAP(int, statvfs, (const char *path, struct statvfs *to), at_path, path, path, to)
WRAP(int, mkdir, (const char *path, mode_t mode), at_path, path, path, mode)
WRAP(int, rename, (const char *path, const char *to), at_path, path, path, to)
WRAP(int, unlink, (const char *path), at_path, path, path)
WRAP(int, fstat, (int file, struct stat *to), at_file, file, file, to)
WRAP(int, fcntl, (int file, int command, ...), at_file, file, file, command, ARGUMENT_AFTER(command, void *))
WRAP(int, flock, (int file, int how), at_file, file, file, how)
WRAP(int, ftruncate, (int file, off_t size), at_file, file, file, size)
WRAP(int, fsync, (int file), at_file, file, file)
WRAP(int, fdatasync, (int file), at_file, file, file)
WRAP(ssize_t, read, (int file, void *to, size_t size), at_file, file, file, to, size)
WRAP(ssize_t, pread, (int file, void *to, size_t size, off_t at), at_file, file, file, to, size, at)
WRAP(ssize_t, write, (int file, const void *from, size_t size), at_file, file, file, from, size)
WRAP(ssize_t, pwrite, (int file, const void *from, size_t size, off_t at), at_file, file, file, from, size, at)
// clang-format on

DIR *opendir(const char *path) { return at_path("opendir", path) ? NULL : REAL(opendir)(path); }
struct dirent *readdir(DIR *list) { return at_file("readdir", dirfd(list)) ? NULL : REAL(readdir)(list); }

// Each case waits for saves, which at their low priority would starve on a busy machine.
int setpriority(int which, id_t who, int priority) { return 0; }

// Linux frees the descriptor even when close fails.
int close(int file) {
    const int failure = at_file("close", file), status = REAL(close)(file);
    return failure ? (errno = failure, -1) : status;
}

// clang-format off
ALSO_64(open) ALSO_64(openat) ALSO_64(stat) ALSO_64(lstat) ALSO_64(fstat) ALSO_64(statvfs)
ALSO_64(fcntl) ALSO_64(ftruncate) ALSO_64(pread) ALSO_64(pwrite) ALSO_64(readdir)
