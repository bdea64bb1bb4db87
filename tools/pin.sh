#!/bin/sh
# Moves the pin in pyproject.toml to another llama-cpp-python. Usage: pin.sh PYTHON VERSION CACHE
set -eu
case "$2" in
"" | *[!0-9.]*) echo "usage: make pin VERSION=0.3.39" >&2 && exit 2 ;;
esac
"$1" -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$3" "llama-cpp-python==$2"
sha256=$("$1" -c 'import hashlib, sys; print(hashlib.sha256(sys.stdin.buffer.read()).hexdigest())' <"$3/llama_cpp_python-$2.tar.gz")
sed -e "s/llama-cpp-python==[0-9.]*/llama-cpp-python==$2/" -e "s/^llama-sha256 = .*/llama-sha256 = \"$sha256\"/" \
    pyproject.toml >pyproject.toml.new
mv pyproject.toml.new pyproject.toml
