#!/bin/sh
# Checks what can be checked of an xcframework without Apple's tools. ZIG is a Python with the ziglang package.
# Usage: apple.sh ARCHIVE, in the project's root.
set -eu
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unzip -q "$1" -d "$work"

python3 - "$work/mxpred.xcframework" <<'END'
import pathlib, plistlib, struct, sys

root = pathlib.Path(sys.argv[1])
slices = plistlib.loads((root / "Info.plist").read_bytes())["AvailableLibraries"]
# Mach-O's numbers for the platforms, as the command LC_BUILD_VERSION gives them.
platforms = {("macos", None): 1, ("ios", None): 2, ("ios", "simulator"): 7}
BUILD_VERSION, IPHONE_VERSION, ARM64 = 0x32, 0x25, 0x0100000C
for entry in slices:
    folder = root / entry["LibraryIdentifier"]
    library = (folder / entry["LibraryPath"]).read_bytes()
    assert (folder / entry["HeadersPath"] / "module.modulemap").exists()
    start = library.index(struct.pack("<II", 0xFEEDFACF, ARM64))
    position, found = start + 32, None
    for _ in range(struct.unpack_from("<I", library, start + 16)[0]):
        command, size, platform = struct.unpack_from("<III", library, position)
        found = {BUILD_VERSION: platform, IPHONE_VERSION: 2}.get(command, found)
        position += size
    assert found == platforms.pop((entry["SupportedPlatform"], entry.get("SupportedPlatformVariant"))), folder
assert not platforms
END

slice=$work/mxpred.xcframework/macos-arm64
printf '#pragma clang module import mxpred\nint f(void) { return MXPredCancel(0) + MXExecutorFree(0); }\n' >"$work/module.c"
"$ZIG" -m ziglang cc -target aarch64-macos -fmodules -fmodules-cache-path="$work" -I"$slice/Headers" -c "$work/module.c" -o "$work/module.o"
"$ZIG" -m ziglang cc -target aarch64-macos -I"$slice/Headers" c_examples/digits.c "$slice/libmxpred.a" -o "$work/digits"
echo "the module imports, and the example links for macOS"
