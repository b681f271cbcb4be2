#!/bin/sh
# Prints the licence notices of all that is compiled into a package, for these targets and the default features.
# Usage: notices.sh PACKAGE TARGET..., with ZIG set if that compiler's runtime is linked in too.
set -eu
package=$1
shift
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

for target in "$@"; do
    [ "$target" != host-tuple ] || target=$(rustc --print host-tuple)
    ${CARGO:-cargo} tree --locked -q -p "$package" --target "$target" -e normal,no-proc-macro --prefix none -f '{p} {l}' >>"$work/crates"
    ${CARGO:-cargo} metadata --locked -q --format-version 1 --filter-platform "$target" >>"$work/metadata"
done
grep -o '"manifest_path":"[^"]*"' "$work/metadata" | cut -d'"' -f4 >"$work/manifests"

title() { printf '\n==== %s\n\n' "$*"; }

echo "mxpred contains the following software of others. Its own licence is in LICENSE."
sed '/^mxpred/d; s/ (\*)$//' "$work/crates" | sort -u | while read -r name version licence; do
    title "$name $version: $licence"
    # A vendored crate's folder may lack the version.
    manifest=$(grep -m1 -F "/$name-${version#v}/Cargo.toml" "$work/manifests" || grep -m1 -F "/$name/Cargo.toml" "$work/manifests")
    find "${manifest%/*}" -maxdepth 2 -type f \( -iname 'licen[cs]e*' -o -iname 'copying*' -o -iname 'notice*' \) |
        sort >"$work/files"
    [ -s "$work/files" ] || echo "The crate has no licence file. Its terms are those named above."
    while read -r file; do cat "$file" && echo; done <"$work/files"
done

title "The Rust standard library: MIT OR Apache-2.0"
notices=$(rustc --print sysroot)/share/doc/rust/COPYRIGHT-library.html
if [ -f "$notices" ]; then
    sed 's/<[^>]*>//g; s/&#34;/"/g; s/&#39;/'"'"'/g; s/&#60;/</g; s/&#62;/>/g; s/&#38;/\&/g; s/^ *//' "$notices" | cat -s
else
    echo "Copyright The Rust Project Contributors. It is used under Apache-2.0, whose text is in LICENSE."
fi

if [ -n "${ZIG:-}" ]; then
    zig=$("$ZIG" -c 'import ziglang; print(ziglang.__path__[0])')
    title "Zig's compiler runtime: MIT"
    cat "$zig/LICENSE"
    title "LLVM's libunwind: Apache-2.0 WITH LLVM-exception"
    cat "$zig/lib/libunwind/LICENSE.TXT"
fi
