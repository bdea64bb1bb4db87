#!/bin/sh
# Names whatever the Makefile needs and cannot install, before anything slow starts.
# Usage: prerequisites.sh PYTHON [MODEL]
missing() {
    echo "kvseq needs $1" >&2
    status=1
}
compiles() { printf '%s\n' "$1" | "${CXX:-c++}" -std=c++17 -x c++ -fsyntax-only - 2>/dev/null; }

status=0
if ! "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
    missing "Python 3.11 or later; name one with: make PYTHON=python3.12"
elif ! "$1" -c 'import ensurepip, venv' 2>/dev/null; then
    missing "Python's venv module (Debian: apt install python3-venv)"
fi
if ! compiles '#include <filesystem>'; then
    missing "a C++17 compiler (Debian: apt install g++; macOS: xcode-select --install)"
elif ! compiles '#include <sqlite3.h>'; then
    missing "SQLite's headers (Debian: apt install libsqlite3-dev)"
fi
if ! command -v patch >/dev/null; then
    missing "the patch program (Debian: apt install patch)"
fi
if [ -n "$2" ] && [ ! -f "$2" ]; then
    missing "a model, and $2 is not a file"
fi
exit $status
