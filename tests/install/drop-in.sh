#!/bin/sh
# Builds programs against the real MXNet's headers and library. They must print the recorded answers with that library,
# and again with ours in its place, which the loader finds through ldconfig's cache and in no other way.
# Usage: drop-in.sh MXNET, in the project's root. The cache is a private one, in a mount namespace.
set -eu
mxnet=$1 work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset LD_LIBRARY_PATH
export MXNET_ENGINE_TYPE=NaiveEngine MXNET_SUBGRAPH_BACKEND=NONE PATH="$PATH:/sbin"

$MAKE -s install-mxnet-compat PREFIX="$work/prefix"
ldconfig -X -C "$work/ld.so.cache" "$work/prefix/lib"
with_our_cache() {
    unshare --map-root-user --mount sh -c 'mount --bind "$0" /etc/ld.so.cache && exec "$@"' "$work/ld.so.cache" "$@"
}

for client in classic_client executor_client; do
    $CC -Wall -Wextra -Werror -isystem "$mxnet/include" "tests/c/$client.c" -o "$work/$client" \
        -L"$mxnet" -Wl,-rpath-link,"$mxnet" -lmxnet
    LD_LIBRARY_PATH=$mxnet "$work/$client" | diff "tests/c/$client.txt" -
    with_our_cache ldd "$work/$client" | grep -F "libmxnet.so => $work/prefix/lib/"
    with_our_cache "$work/$client" | diff "tests/c/$client.txt" -
done

# Our own header, over MXNet's two.
printf '#include <mxpred.h>\n#include <mxnet/c_api.h>\n' >"$work/both.c"
mkdir "$work/include"
cp include/mxpred.h "$work/include"
$CC -std=c11 -Wall -Werror -fsyntax-only -I"$work/include" -isystem "$mxnet/include" "$work/both.c"
echo "the same answers"
