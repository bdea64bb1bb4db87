#!/bin/sh
# Prints a name for what the compiler makes of "this CPU". llama.cpp is compiled for that, and dies of an illegal
# instruction on a CPU that lacks any of it.
case "$(uname -m)" in
arm64 | aarch64) native=-mcpu=native ;;
*) native=-march=native ;;
esac
features=$(${CC:-cc} $native -dM -E -x c /dev/null 2>/dev/null | LC_ALL=C sort | cksum)
echo "$(uname -s)-$(uname -m)-${features%% *}"
