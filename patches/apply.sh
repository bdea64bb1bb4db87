#!/bin/sh
# Applies kvseq's patches to a llama.cpp source tree: all of them, or none.
# Usage: patches/apply.sh LLAMA_CPP_DIR
set -eu
patches=$(cd "$(dirname "$0")" && pwd)
if [ $# -ne 1 ] || [ ! -f "$1/include/llama.h" ]; then
    echo "usage: $0 LLAMA_CPP_DIR (the folder that holds include/llama.h)" >&2
    exit 2
fi
tree=$1
run() { patch --directory="$tree" --strip=1 --fuzz=0 --force --no-backup-if-mismatch "$@"; }

if [ -f "$tree/tools/server/server-kvseq.h" ]; then
    echo "$tree has kvseq's patches already; nothing was changed" >&2
    exit 1
fi
for file in "$patches"/*.patch; do
    if ! report=$(run --dry-run <"$file" 2>&1); then
        printf '%s\n' "$report" >&2
        echo "$(basename "$file") does not fit $tree, and nothing was changed. patches/README.md names the llama.cpp that it is for." >&2
        exit 1
    fi
done
for file in "$patches"/*.patch; do
    run --silent <"$file"
done
