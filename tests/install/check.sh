#!/bin/sh
# Builds and runs programs outside the checkout, from nothing but an installation, and from the archive once moved.
# Usage: check.sh ARCHIVE LIBC PROFILE, in the project's root. The last two say how the archive was built.
set -eu
root=$PWD work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp -r c_examples models/digits tests/install "$work"

use() (
    prefix=$1
    cd "$work"
    export PKG_CONFIG_PATH="$prefix/lib/pkgconfig"
    $CC c_examples/digits.c -o shared $(pkg-config --cflags --libs mxpred)
    readelf -d shared | grep -q 'NEEDED.*libmxpred\.so\.0'
    LD_LIBRARY_PATH="$prefix/lib" ./shared cpu digits | grep right
    $CC -static c_examples/digits.c -o static $(pkg-config --static --cflags --libs mxpred) 2>static.log || cat static.log
    ./static cpu digits | grep right
    rm -rf cmake shared static
    cmake -S install -B cmake -DCMAKE_PREFIX_PATH="$prefix" >/dev/null
    cmake --build cmake -j 2 >/dev/null
    cmake/digits-mxpred digits
    cmake/digits-static digits
    "$prefix/bin/mxpred" devices
)

echo "== make install"
$MAKE -s install-mxnet-compat PREFIX=/usr DESTDIR="$work/staged"
prefix=$work/staged/usr
use "$prefix"
tests/abi/check.sh "$prefix/lib/libmxpred.so"

nm -g --defined-only "$prefix/lib/libmxpred.a" | awk 'NF == 3 && $3 !~ /^Java_org_dmlc/ { print $3 }' |
    LC_ALL=C sort | diff tests/abi/symbols.txt -

echo "== MXNet's names"
for flags in "$(PKG_CONFIG_PATH="$prefix/lib/pkgconfig" pkg-config --cflags --libs mxnet)" \
    "-I$prefix/include -L$prefix/lib -lmxnet" "-I$prefix/include -L$prefix/lib -lmxnet_predict"; do
    $CC tests/c/classic_client.c -o "$work/classic" $flags
    LD_LIBRARY_PATH="$prefix/lib" "$work/classic" | diff tests/c/classic_client.txt -
done
if [ ! -L "$prefix/lib/libmxnet.so" ]; then
    for name in libmxnet.so libmxnet_predict.so; do
        readelf -d "$prefix/lib/$name" | grep SONAME | grep -F "[$name]"
    done
fi
$CC -Iinclude tests/install/both_names.c -o "$work/both_names" -ldl
"$work/both_names" "$prefix/lib/libmxnet.so" "$prefix/lib/libmxnet_predict.so"
rm "$prefix/lib/libmxnet.so"
echo real >"$prefix/lib/libmxnet.so"
if packaging/mxnet-names.sh install "$prefix/lib" libmxpred.so.0 2>/dev/null; then
    exit 1
fi

echo "== make uninstall"
$MAKE -s uninstall PREFIX=/usr DESTDIR="$work/staged"
[ "$(find "$prefix" ! -type d)" = "$prefix/lib/libmxnet.so" ]
[ "$(cat "$prefix/lib/libmxnet.so")" = real ]

echo "== make dist"
rm -rf "$work/staged"
mkdir "$work/moved"
tar -C "$work/moved" --strip-components 1 -xzf "$root/$1"
use "$work/moved"
grep -q serde_json "$work/moved/share/doc/mxpred/THIRD-PARTY.txt"
# The oldest glibc that the archive promises.
if [ "$2" = gnu ] && objdump -T "$work/moved/lib/libmxpred.so" "$work/moved/bin/mxpred" | grep -E 'GLIBC_2\.(1[89]|[2-9][0-9])'; then
    exit 1
fi

echo "== size and dependencies"
size=$(wc -c <"$work/moved/lib/libmxpred.so")
echo "$size bytes"
[ "$3" != compact ] || [ "$size" -lt 6000000 ]
if readelf -d "$work/moved/lib/libmxpred.so" | grep NEEDED | grep -Ev '\[(libc|libm|libdl|libpthread|libgcc_s|ld-linux.*)\.so'; then
    exit 1
fi
