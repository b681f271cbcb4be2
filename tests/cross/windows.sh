#!/bin/sh
# Builds the C and C++ tests against the archive for Windows, and runs them under Wine.
# Usage: windows.sh ARCHIVE, in the project's root.
set -eu
work=$PWD/build/windows
# Outside the project, since it holds a link to the root folder, which cargo would follow.
WINEPREFIX=$(mktemp -d)
trap 'wineserver -k; rm -rf "$WINEPREFIX"' EXIT
export WINEPREFIX WINEDEBUG=-all WINEDLLOVERRIDES='mscoree,mshtml='
rm -rf "$work"
unzip -q "$1" -d "$work"
mv "$work"/mxpred-*/* "$work"
# The programs run there, and leave files behind.
cp -r models "$work"
mkdir "$work/build"
x86_64-w64-mingw32-gcc -shared tests/cross/process_prng.c -o "$work/bin/bcryptprimitives.dll" -ladvapi32

x86_64-w64-mingw32-objdump -p "$work/bin/mxpred.dll" >"$work/headers"
awk '/^\t\[ *[0-9]+\] (MX|NN)/ { print $NF }' "$work/headers" | LC_ALL=C sort | diff tests/abi/symbols.txt -
# It needs none of mingw-w64's own libraries.
if grep 'DLL Name: lib' "$work/headers"; then exit 1; fi

run() {
    source=$1
    shift
    program=$work/bin/$(basename "${source%.*}").exe
    compiler=gcc
    [ "${source##*.}" = c ] || compiler='g++-posix -std=c++20'
    echo "== $source" >&2
    x86_64-w64-mingw32-$compiler -Wall -Wextra -Werror -D__USE_MINGW_ANSI_STDIO -I"$work/include" "$source" -o "$program" \
        -static -pthread "$work/lib/libmxpred.dll.a"
    (cd "$work" && wine "$program" "$@") >"$work/output"
}

for name in windows interface arrays; do run tests/c/$name.c cpu; done
run tests/c/wrapper.cpp cpu
for name in digits three_ways chained_parts; do run c_examples/$name.c cpu; done
for name in classic_client executor_client; do
    run tests/c/$name.c
    tr -d '\r' <"$work/output" | diff tests/c/$name.txt -
done
echo "the tests pass under Wine"
