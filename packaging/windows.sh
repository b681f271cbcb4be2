#!/bin/sh
# Makes the archive for Windows with mingw-w64.   Usage: make dist-windows
set -eu
. packaging/common.sh
root=$work/archive/$(basename "$1" .zip)

build x86_64-pc-windows-gnu cdylib
mkdir -p "$root/bin" "$root/lib"
x86_64-w64-mingw32-strip -o "$root/bin/mxpred.dll" "$built/mxpred.dll"
cp "$built/libmxpred.dll.a" "$root/lib"
# Microsoft's `lib /def:mxpred.def /machine:x64` makes an import library of this.
{ echo 'LIBRARY mxpred.dll' && echo EXPORTS && cat tests/abi/symbols.txt; } >"$root/lib/mxpred.def"
cp -r include "$root"
add_licences "$root" x86_64-pc-windows-gnu
pack "$work/archive" "$1"
