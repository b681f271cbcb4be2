#!/bin/sh
# Runs the archive's example and its tool on nothing but another C library.
# Usage: old-linux.sh ARCHIVE SYSROOT, where SYSROOT has glibc 2.17, such as conda-forge's sysroot_linux-64=2.17.
#        old-linux.sh ARCHIVE, for the musl archive, with musl-gcc installed.
set -eu
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
tar -C "$work" --strip-components 1 -xzf "$1"
cd "$work/share/doc/mxpred/example"

if [ $# = 1 ]; then
    compile() { musl-gcc "$@"; }
    run() { LD_LIBRARY_PATH=$work/lib "$@"; }
else
    sysroot=$2
    compile() { ${CC:-cc} --sysroot="$sysroot" -B"$sysroot/usr/lib64" -L"$sysroot/usr/lib64" -L"$sysroot/lib64" "$@"; }
    run() { "$sysroot"/lib64/ld-linux*.so.? --inhibit-cache --library-path "$sysroot/lib64:$work/lib" "$@"; }
    run "$sysroot/lib64/libc.so.6" | grep 'version 2\.17'
fi

compile -I"$work/include" digits.c -o digits -L"$work/lib" -lmxpred
run ./digits cpu models/digits | grep right
run "$work/bin/mxpred" devices
