#!/bin/sh
# Makes an xcframework of static libraries, which takes none of Apple's tools.   Usage: make xcframework
set -eu
. packaging/common.sh
root=$work/archive/mxpred.xcframework

# Arguments: Rust's name for the target, the platform, and its variant if any.
add_slice() {
    slice=$2-arm64${3:+-$3}
    build "$1" staticlib --no-default-features --features onnx,quantized
    mkdir -p "$root/$slice"
    cp "$built/libmxpred.a" "$root/$slice"
    cp -r include "$root/$slice/Headers"
    cp packaging/module.modulemap "$root/$slice/Headers"
    cat >>"$work/slices" <<END
    <dict>
      <key>LibraryIdentifier</key><string>$slice</string>
      <key>LibraryPath</key><string>libmxpred.a</string>
      <key>HeadersPath</key><string>Headers</string>
      <key>SupportedArchitectures</key><array><string>arm64</string></array>
      <key>SupportedPlatform</key><string>$2</string>${3:+
      <key>SupportedPlatformVariant</key><string>$3</string>}
    </dict>
END
}
add_slice aarch64-apple-ios ios
add_slice aarch64-apple-ios-sim ios simulator
add_slice aarch64-apple-darwin macos

cat >"$root/Info.plist" <<END
<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE plist PUBLIC "-//Apple//DTD PLIST 1.0//EN" "http://www.apple.com/DTDs/PropertyList-1.0.dtd">
<plist version="1.0">
<dict>
  <key>AvailableLibraries</key>
  <array>
$(cat "$work/slices")
  </array>
  <key>CFBundlePackageType</key><string>XFWK</string>
  <key>XCFrameworkFormatVersion</key><string>1.0</string>
</dict>
</plist>
END
add_licences "$root" aarch64-apple-ios
pack "$work/archive" "$1"
