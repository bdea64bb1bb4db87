"""Beside a llama.cpp that it was not built for, kvseq works, steps aside or refuses. It never crashes."""

import ctypes
from pathlib import Path

import llama_cpp
import pytest
from support.builds import shared_library
from support.command import refusal
from support.marks import needs_linux
from support.processes import PRINTS_RESTORED_TOKENS, python
from support.store import stored_tokens
from support.texts import letters

REAL_LIBRARY = Path(llama_cpp.llama_cpp._lib._name)


def altered_libllama(folder, source, *flags):
    """Build a libllama that has the functions in `source`, and takes all the others from the real one.

    Return the environment in which a process uses it.
    """
    linking = "-Wl,--no-as-needed", REAL_LIBRARY, f"-Wl,-rpath,{REAL_LIBRARY.parent}"
    shared_library(folder / "libllama.so", source, *flags, *linking)
    for pattern in ("libggml*", "libmtmd*"):
        for library in REAL_LIBRARY.parent.glob(pattern):
            (folder / library.name).symlink_to(library)
    return {"LLAMA_CPP_LIB_PATH": str(folder)}


def test_with_too_old_a_llama_cpp_python_attach_warns_and_runs_uncached(small):
    program = "import llama_cpp; llama_cpp.__version__ = '0.3.2'" + PRINTS_RESTORED_TOKENS
    done = python(program, small(), letters(50))
    assert done.stdout == "0\n"
    assert "without the cache: llama-cpp-python is 0.3.2" in done.stderr
    assert stored_tokens() == 0


@needs_linux
def test_with_another_libllama_attach_works_and_a_command_says_what_it_needs(small, tmp_path):
    env = altered_libllama(tmp_path, 'const char *llama_version(void) { return "9.9.9"; }')
    assert [python(PRINTS_RESTORED_TOKENS, small(), letters(50), env=env).stdout for _ in range(2)] == ["0\n", "49\n"]
    message = refusal("run", "-m", small(), "-p", "Hi", env=env)
    assert "is llama.cpp 9.9.9" in message
    assert f"pip install llama-cpp-python=={llama_cpp.__version__}" in message


@needs_linux
def test_with_another_state_format_nothing_crashes(small, tmp_path):
    change = "long llama_state_seq_get_data_ext(void *context, char *data, long size) { *data = 7; return size; }"
    done = python(PRINTS_RESTORED_TOKENS, small(), letters(50), env=altered_libllama(tmp_path, change))
    assert done.stdout == "0\n"
    assert "in a format that kvseq was not built for" in done.stderr


# The real defaults, with one more field of 4 bytes at OFFSET. What follows it moves, up to the padding that ends at
# END. A caller that did not notice would go on to make a context, and abort.
OTHER_PARAMS = """
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

typedef struct { char bytes[SIZE]; } RealParams;
typedef struct { char bytes[END > SIZE ? END : SIZE]; } OtherParams;

OtherParams llama_context_default_params(void) {
    RealParams (*real_defaults)(void) = dlsym(RTLD_NEXT, "llama_context_default_params");
    const RealParams real = real_defaults();
    OtherParams other = {0};
    memcpy(other.bytes, real.bytes, SIZE);
    memmove(other.bytes + OFFSET + 4, other.bytes + OFFSET, END - OFFSET - 4);
    return other;
}

void *llama_init_from_model(void) { abort(); }
"""
PARAMS = llama_cpp.llama_context_params
SIZE = ctypes.sizeof(PARAMS)


@needs_linux
@pytest.mark.parametrize(
    ("offset", "end"),
    [(PARAMS.n_threads.offset, PARAMS.cb_eval.offset), (SIZE, SIZE + 8)],
    ids=["of the same size", "with a field at the end"],
)
def test_a_libllama_of_the_same_name_with_other_structures_is_refused(small, tmp_path, offset, end):
    env = altered_libllama(
        tmp_path, OTHER_PARAMS, "-D_GNU_SOURCE", f"-DSIZE={SIZE}", f"-DOFFSET={offset}", f"-DEND={end}"
    )
    assert "llama_context_params" in refusal("run", "-m", small(), "-p", "Hi", "--rope-freq-base", 50, env=env)
