#!/bin/sh
# Makes an AAR with Prefab metadata.   Usage: make aar, with ANDROID_NDK_HOME set.
set -eu
. packaging/common.sh
output=$1 version=$2
# The oldest Android that current NDKs serve.
api=21
ndk=${ANDROID_NDK_HOME:?set it to the folder of an NDK}
tools=$(echo "$ndk"/toolchains/llvm/prebuilt/*/bin)
ndk_version=$(sed -n 's/^Pkg.Revision *= *\([0-9]*\).*/\1/p' "$ndk/source.properties")
root=$work/aar
module=$root/prefab/modules/mxpred
# Android 15 has devices with pages of 16 kB.
pages=-Wl,-z,max-page-size=16384

# Arguments: Android's name for the ABI, Rust's, and the NDK's.
add_abi() {
    compiler=$tools/$3$api-clang
    build "$2" cdylib --no-default-features --features jni,onnx,quantized -- -Clinker="$compiler" -Cstrip=symbols \
        -Clink-arg=-Wl,-soname,libmxpred.so -Clink-arg="$pages"
    mkdir -p "$root/jni/$1" "$module/libs/android.$1"
    cp "$built/libmxpred.so" "$root/jni/$1"
    cp "$built/libmxpred.so" "$module/libs/android.$1"
    printf '{"abi": "%s", "api": %d, "ndk": %d, "stl": "none", "static": false}\n' "$1" "$api" "$ndk_version" \
        >"$module/libs/android.$1/abi.json"
    # MXNet's Java class loads this name, and finds its methods in the library that it depends on.
    "$compiler" -shared -nostdlib -o "$root/jni/$1/libmxnet_predict.so" -Wl,-soname,libmxnet_predict.so "$pages" \
        -Wl,--no-as-needed "$root/jni/$1/libmxpred.so"
}
add_abi arm64-v8a aarch64-linux-android aarch64-linux-android
add_abi armeabi-v7a armv7-linux-androideabi armv7a-linux-androideabi
add_abi x86_64 x86_64-linux-android x86_64-linux-android

cp -r include "$module"
echo '{"export_libraries": [], "library_name": "libmxpred"}' >"$module/module.json"
printf '{"schema_version": 2, "name": "mxpred", "version": "%s", "dependencies": []}\n' "$version" >"$root/prefab/prefab.json"
cat >"$root/AndroidManifest.xml" <<END
<?xml version="1.0" encoding="utf-8"?>
<manifest xmlns:android="http://schemas.android.com/apk/res/android" package="mxpred.library">
  <uses-sdk android:minSdkVersion="$api" />
</manifest>
END
add_licences "$root/META-INF" aarch64-linux-android
pack "$root" "$output"
