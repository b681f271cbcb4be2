#!/bin/sh
# Holds the library, the headers and the docs to symbols.txt, which may only ever grow.   Usage: check.sh LIBRARY
set -eu
export LC_ALL=C
here=$(dirname "$0")
root=$here/../..

same_as_list() {
    sort -u | diff "$here/symbols.txt" - || { echo "$1 and tests/abi/symbols.txt differ"; exit 1; }
}

nm -D --defined-only "$1" | awk '$3 !~ /^Java_org_dmlc_mxnet_Predictor_/ { print $3 }' | same_as_list "the library's exports"
cat "$root"/include/*.h "$root"/include/mxnet/*.h |
    sed -nE 's/^(MXNET_DLL )?(int |const char \*)((MX|NN)[A-Za-z]+)\(.*/\3/p' | same_as_list "the headers"
sed -n '/^## What waits/,/^## /p' "$root/docs/async.md" | grep '^|' | cut -d'|' -f2 | grep -oE '(MX|NN)[A-Za-z]+' |
    same_as_list "the table in docs/async.md"

for header in mxpred.h mxnet/c_predict_api.h mxnet/c_api.h; do
    ${CC:-cc} -std=c99 -Wall -Wextra -Wpedantic -Wstrict-prototypes -Werror -fsyntax-only "$root/include/$header"
done
${CC:-cc} -std=c11 -I"$root/include" -fsyntax-only "$here/layout.c"
echo "$(wc -l <"$here/symbols.txt") functions agree"
