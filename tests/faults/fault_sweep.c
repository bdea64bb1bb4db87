// A library that test_fault_sweep.py preloads. It numbers the file calls under one folder, and makes one of them fail.
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

enum { MAX_CALLS = 8192, PATH_BYTES = 512, KILL = 0 };

static char watched_folder[PATH_BYTES];
static int failing_call;
static int fault;
static atomic_bool is_armed;

// Each call since arming, as its name and its path within the folder.
static char calls[MAX_CALLS][PATH_BYTES];
static atomic_int n_calls;

// Starts counting the calls under `folder`. Call number `nth` then meets `new_fault`. A positive fault is the errno
// that the call fails with. With a negative one, so does each later call of that name on that path. 0 is SIGKILL.
void sweep_arm(const char *folder, int nth, int new_fault) {
    snprintf(watched_folder, sizeof watched_folder, "%s", folder);
    failing_call = nth;
    fault = new_fault;
    n_calls = 0;
    is_armed = true;
}

// Stops counting, and returns how many calls there were.
int sweep_disarm(void) {
    is_armed = false;
    return n_calls;
}

const char *sweep_call(int nth) { return calls[nth]; }

// Notes a call. Returns true, with errno set, if the call must fail.
static bool path_fails(const char *name, const char *path) {
    const size_t folder_length = strlen(watched_folder);
    if (!is_armed || strncmp(path, watched_folder, folder_length) != 0) {
        return false;
    }
    const int nth = n_calls++;
    char *call = calls[nth % MAX_CALLS];
    snprintf(call, PATH_BYTES, "%s .%s", name, path + folder_length);

    const bool repeats_the_failure = fault < 0 && nth > failing_call && strcmp(call, calls[failing_call]) == 0;
    if (nth != failing_call && !repeats_the_failure) {
        return false;
    }
    if (fault == KILL) {
        raise(SIGKILL);
    }
    errno = abs(fault);
    return true;
}

static bool file_fails(const char *name, int file) {
    if (!is_armed) {
        return false;
    }
    char link[64];
    char path[PATH_BYTES] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    return readlink(link, path, sizeof path - 1) > 0 && path_fails(name, path);
}

// The C library's own function of that name.
#define REAL(name)                                                                                                     \
    ({                                                                                                                 \
        static __typeof(name) *_Atomic real;                                                                           \
        if (!real) {                                                                                                   \
            real = dlsym(RTLD_NEXT, #name);                                                                            \
        }                                                                                                              \
        real;                                                                                                          \
    })

// The first variadic argument of the enclosing function.
#define ARGUMENT_AFTER(last, type)                                                                                     \
    ({                                                                                                                 \
        va_list more;                                                                                                  \
        va_start(more, last);                                                                                          \
        type argument = va_arg(more, type);                                                                            \
        va_end(more);                                                                                                  \
        argument;                                                                                                      \
    })

// Each defines a function that either fails or passes its arguments on. The parameters must name a `path` or a `file`.
#define ON_PATH(type, name, parameters, arguments)                                                                     \
    type name parameters { return path_fails(#name, path) ? -1 : REAL(name) arguments; }
#define ON_FILE(type, name, parameters, arguments)                                                                     \
    type name parameters { return file_fails(#name, file) ? -1 : REAL(name) arguments; }

// clang-format off
ON_PATH(int, open, (const char *path, int flags, ...), (path, flags, ARGUMENT_AFTER(flags, int)))
ON_PATH(int, openat, (int base, const char *path, int flags, ...), (base, path, flags, ARGUMENT_AFTER(flags, int)))
ON_PATH(int, access, (const char *path, int mode), (path, mode))
ON_PATH(int, stat, (const char *path, struct stat *result), (path, result))
ON_PATH(int, lstat, (const char *path, struct stat *result), (path, result))
ON_PATH(int, statvfs, (const char *path, struct statvfs *result), (path, result))
ON_PATH(int, mkdir, (const char *path, mode_t mode), (path, mode))
ON_PATH(int, rename, (const char *path, const char *target), (path, target))
ON_PATH(int, unlink, (const char *path), (path))
ON_FILE(int, fstat, (int file, struct stat *result), (file, result))
ON_FILE(int, fcntl, (int file, int command, ...), (file, command, ARGUMENT_AFTER(command, void *)))
ON_FILE(int, flock, (int file, int operation), (file, operation))
ON_FILE(int, ftruncate, (int file, off_t size), (file, size))
ON_FILE(int, fsync, (int file), (file))
ON_FILE(int, fdatasync, (int file), (file))
ON_FILE(ssize_t, read, (int file, void *data, size_t size), (file, data, size))
ON_FILE(ssize_t, pread, (int file, void *data, size_t size, off_t offset), (file, data, size, offset))
ON_FILE(ssize_t, write, (int file, const void *data, size_t size), (file, data, size))
ON_FILE(ssize_t, pwrite, (int file, const void *data, size_t size, off_t offset), (file, data, size, offset))
// clang-format on

DIR *opendir(const char *path) { return path_fails("opendir", path) ? NULL : REAL(opendir)(path); }

struct dirent *readdir(DIR *folder) { return file_fails("readdir", dirfd(folder)) ? NULL : REAL(readdir)(folder); }

// Linux frees the descriptor even when close fails.
int close(int file) {
    const bool fails = file_fails("close", file);
    const int status = REAL(close)(file);
    if (fails) {
        errno = abs(fault);
        return -1;
    }
    return status;
}

// Each case waits for saves, which at their low priority would starve on a busy machine.
int setpriority(int which, id_t who, int priority) { return 0; }

// glibc has a second name for each of these, which ends in 64.
#define ALSO_64(name) extern __typeof(name) name##_64 __asm__(#name "64") __attribute__((alias(#name)))
ALSO_64(open);
ALSO_64(openat);
ALSO_64(stat);
ALSO_64(lstat);
ALSO_64(fstat);
ALSO_64(statvfs);
ALSO_64(fcntl);
ALSO_64(ftruncate);
ALSO_64(pread);
ALSO_64(pwrite);
ALSO_64(readdir);
