#!/bin/sh
# Builds and runs a project that adds this one with FetchContent.   Usage: check.sh BUILD_FOLDER, in the project's root.
set -eu
build=$1
mkdir -p "$build"

expect_target() {
    expected=$1
    shift
    printf 'include(packaging/rust-target.cmake)\nmxpred_rust_target(target)\nmessage("${target}")\n' |
        sed "s|packaging|$PWD/&|" >"$build/target.cmake"
    found=$(cmake "$@" -P "$build/target.cmake" 2>&1)
    [ "$found" = "$expected" ] || { echo "$* gives $found, not $expected"; exit 1; }
}
expect_target aarch64-unknown-linux-gnu -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64
expect_target armv7-unknown-linux-gnueabihf -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=arm
expect_target armv7-linux-androideabi -DCMAKE_SYSTEM_NAME=Android -DCMAKE_SYSTEM_PROCESSOR=armv7-a
expect_target aarch64-apple-ios -DCMAKE_SYSTEM_NAME=iOS -DAPPLE=1 -DCMAKE_OSX_ARCHITECTURES=arm64
expect_target x86_64-pc-windows-gnu -DCMAKE_SYSTEM_NAME=Windows -DWIN32=1 -DCMAKE_SYSTEM_PROCESSOR=AMD64

echo '#[no_mangle] pub extern "C" fn other() { println!("{:?}", std::env::args()); }' |
    rustc - --crate-type staticlib -o "$build/libother.a"
cmake -S tests/cmake -B "$build" -DOTHER_RUST_LIBRARY="$build/libother.a" -DMXPRED_PROFILE=dev -DMXPRED_FEATURES= >/dev/null
cmake --build "$build"
for kind in mxpred static; do
    "$build/digits-$kind" cpu models/digits | grep right
done
