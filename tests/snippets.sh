#!/bin/sh
# Compiles the c, cpp, rust and sh blocks of Markdown files.   Usage: snippets.sh LIB_DIR SCRATCH FILE...
#
# A block is either whole definitions or a run of statements, which is then put inside a function. C and C++ blocks
# that include nothing get our headers and the usual standard ones.
set -eu
lib_dir=$1 scratch=$2
shift 2
include=$(dirname "$0")/../include
rm -rf "$scratch"
mkdir -p "$scratch"

awk -v scratch="$scratch" '
    FNR == 1 { inside = 0 }
    /^ *```/ {
        inside = !inside
        language = $0; sub(/^ *```/, "", language); sub(/[ ,].*/, "", language)
        name = FILENAME; gsub(/[^A-Za-z0-9]/, "_", name)
        if (file != "") close(file)
        file = inside && language ~ /^(c|cpp|rust|sh)$/ ? scratch "/" name "_" FNR "." language : ""
        next
    }
    file != "" { print > file }
' "$@"

as_definitions() { cat "$1"; }
as_c_statements() { grep '^#include' "$1" || true; echo 'int snippet(void) {'; grep -v '^#include' "$1"; echo 'return 0; }'; }
as_rust_statements() { echo 'pub fn snippet() -> Result<(), Box<dyn std::error::Error>> {'; cat "$1"; echo 'Ok(()) }'; }

flags="-I$include -Wall -Wextra -Werror -Wno-unused -fsyntax-only"
implied() { grep -q '^#include' "$block" || printf ' -include %s' stdio.h stdlib.h string.h "$@"; }
compile_c() { ${CC:-cc} -std=gnu11 $flags $(implied mxpred.h mxnet/c_api.h) -x c -; }
compile_cpp() { ${CXX:-c++} -std=c++20 $flags $(implied mxpred.hpp) -x c++ -; }
compile_rust() {
    rustc --edition 2024 --crate-type lib --emit metadata -A unused -o "$scratch/out.rmeta" \
        --extern "mxpred=$lib_dir/libmxpred.rlib" -L "$lib_dir/deps" -
}

# Arguments: the block, its compiler, and how to wrap it if it is statements.
check() {
    as_definitions "$1" | $2 2>"$scratch/log" || $3 "$1" | $2 2>>"$scratch/log" ||
        { cat "$scratch/log"; echo "${1##*/} compiles neither as definitions nor as statements"; exit 1; }
}

count=0
for block in "$scratch"/*; do
    case $block in
        *.c) check "$block" compile_c as_c_statements ;;
        *.cpp) check "$block" compile_cpp as_c_statements ;;
        *.rust) check "$block" compile_rust as_rust_statements ;;
        *.sh) bash -n "$block" ;;
        *) echo "no snippet was found"; exit 1 ;;
    esac
    count=$((count + 1))
done
echo "$count snippets compile"
