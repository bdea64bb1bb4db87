#!/bin/sh
# `make demo`: installs kvseq without llama-cpp-python, finds a llama-server and a model, and runs bench/demo.py.
# Usage: demo.sh PYTHON [MODEL]
set -eu
folder=$PWD/build/demo
bin=$folder/venv/bin
model=${2:-}
began=$(date +%s)

timed() {
    name=$1
    shift
    start=$(date +%s)
    "$@"
    echo "$name: $(($(date +%s) - start)) s"
}

make_venv() {
    test -x "$bin/pip" || "$1" -m venv "$folder/venv"
    "$bin/pip" install --quiet --disable-pip-version-check "pip>=25.1"
    "$bin/pip" install --quiet --group models
}
install_kvseq() { KVSEQ_SERVE_ONLY=1 "$bin/pip" install --quiet -Cbuild-dir="$folder/wheel" .; }
fetch_server() { "$conda" create --quiet --yes --channel conda-forge --prefix "$folder/llama.cpp" "$package" >/dev/null; }
fetch_model() { "$bin/python" fixtures/models.py >"$folder/model.txt"; }

server=$(command -v llama-server || echo "$folder/llama.cpp/bin/llama-server")
if [ ! -x "$server" ] && ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
    echo "The demo needs llama-server on PATH (brew install llama.cpp), or micromamba or conda to fetch it" >&2
    exit 1
fi
# On Linux, the solver would otherwise prefer a build for a GPU, which is gigabytes larger.
[ "$(uname)" = Linux ] && package='llama.cpp=*=cpu*' || package=llama.cpp

timed "Made a virtual environment" make_venv "$1"

# The downloads mostly wait for the network, so they go on beside the compiler.
echo "Compiling kvseq, and fetching what is missing (a few minutes, the first time)"
downloads=
if [ ! -x "$server" ]; then
    timed "Fetched llama-server from conda-forge" fetch_server &
    downloads="$downloads $!"
fi
if [ -z "$model" ]; then
    timed "Fetched and converted the model" fetch_model &
    downloads="$downloads $!"
fi
timed "Compiled and installed kvseq" install_kvseq
for download in $downloads; do
    wait "$download"
done

timed "Ran the demo" "$bin/python" bench/demo.py "$server" "${model:-$(cat "$folder/model.txt")}" "$folder/cache"
echo "In all: $(($(date +%s) - began)) s"
