#!/bin/sh
# Gives an installed mxpred the names under which programs look for MXNet, unless something else has one of them.
# Usage: link-mxnet-names.sh LIBDIR SONAME
set -eu
lib=$1 soname=$2

refuse_foreign() {
    if { [ -e "$2" ] || [ -L "$2" ]; } && [ "$(readlink "$2")" != "$1" ]; then
        echo "$2 is not mxpred's, so MXNet's names were not installed: remove MXNet, or choose another PREFIX" >&2
        exit 1
    fi
}

for action in refuse_foreign "ln -sf"; do
    $action "$soname" "$lib/libmxnet.so"
    $action "$soname" "$lib/libmxnet_predict.so"
    $action mxpred.pc "$lib/pkgconfig/mxnet.pc"
done
