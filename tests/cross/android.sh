#!/bin/sh
# Checks what can be checked of an AAR without a device.   Usage: android.sh AAR, in the project's root.
set -eu
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unzip -q "$1" -d "$work"
module=$work/prefab/modules/mxpred

python3 -c 'import sys, xml.dom.minidom as xml; xml.parse(sys.argv[1])' "$work/AndroidManifest.xml"
for file in "$work/prefab/prefab.json" "$module/module.json" "$module"/libs/*/abi.json; do
    python3 -m json.tool "$file" >/dev/null
done
diff -r include "$module/include"
grep -q serde_json "$work/META-INF/THIRD-PARTY.txt"

for pair in arm64-v8a:AArch64 armeabi-v7a:ARM x86_64:X86-64; do
    abi=${pair%:*}
    cmp "$work/jni/$abi/libmxpred.so" "$module/libs/android.$abi/libmxpred.so"
    for name in libmxpred.so libmxnet_predict.so; do
        readelf -hdlW "$work/jni/$abi/$name" >"$work/headers"
        grep -q "Machine:.*${pair#*:}" "$work/headers"
        grep SONAME "$work/headers" | grep -qF "[$name]"
        [ "$(awk '$1 == "LOAD" { print $NF }' "$work/headers" | sort -u)" = 0x4000 ]
        if grep TEXTREL "$work/headers"; then exit 1; fi
    done
    grep NEEDED "$work/headers" | grep -qF '[libmxpred.so]'
    readelf --dyn-syms -W "$work/jni/$abi/libmxpred.so" | awk '$5 == "GLOBAL" && $7 != "UND" { print $8 }' >"$work/exports"
    grep -v '^Java_' "$work/exports" | LC_ALL=C sort | diff tests/abi/symbols.txt -
    [ "$(grep -c '^Java_org_dmlc_mxnet_Predictor_' "$work/exports")" = 4 ]
    echo "$abi: $(wc -c <"$work/jni/$abi/libmxpred.so") bytes"
done
