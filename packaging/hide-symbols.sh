#!/bin/sh
# Makes a static ELF library whose only global symbols are our functions. Cargo's own also has those of Rust's standard
# library, which clash with any other Rust library in a program.
# Usage: hide-symbols.sh CARGO_LIBRARY OUTPUT, with CC, NM, OBJCOPY and AR set for another target.
set -eu
input=$1 output=$2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Binutils' plug-in for bitcode may be older than Rust's LLVM, and then misreads the objects that embed any.
${OBJCOPY:-objcopy} --strip-debug -R .llvmbc -R .llvmcmd "$input" "$work/all.a"
${NM:-nm} -g --defined-only "$work/all.a" 2>/dev/null | awk '$3 ~ /^(MX|NN|Java_)/ { print $3 }' >"$work/exports"
# Within one object, references need no global names. Section groups must go too, or a program's linker would drop ours
# for another library's of the same name. With --gc-sections here, weak references would turn strong.
${CC:-cc} -r -nostdlib -o "$work/mxpred.o" -Wl,--force-group-allocation \
    $(sed 's/^/-Wl,-u,/' "$work/exports") "$work/all.a"
${OBJCOPY:-objcopy} --keep-global-symbols="$work/exports" "$work/mxpred.o"
rm -f "$output"
${AR:-ar} rcsD "$output" "$work/mxpred.o"
