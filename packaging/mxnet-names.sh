#!/bin/sh
# Gives an installed mxpred the names under which programs look for MXNet, unless something else has one of them.
# Usage: mxnet-names.sh install|uninstall LIBDIR SONAME
set -eu
action=$1 lib=$2 soname=$3
libraries="libmxnet.so libmxnet_predict.so"

is_ours() {
    case $(readlink "$1" || true) in
    "$soname" | mxpred.pc) ;;
    *) readelf -d "$1" 2>/dev/null | grep FILTER | grep -qF "[$soname]" ;;
    esac
}

for name in $libraries pkgconfig/mxnet.pc; do
    if is_ours "$lib/$name"; then
        [ "$action" = install ] || rm "$lib/$name"
    elif [ "$action" = install ] && { [ -e "$lib/$name" ] || [ -L "$lib/$name" ]; }; then
        echo "$lib/$name is not mxpred's, so MXNet's names were not installed: remove MXNet, or choose another PREFIX" >&2
        exit 1
    fi
done
[ "$action" = install ] || exit 0

# ldconfig knows a library by its SONAME, and so passes over a link to ours. An ELF filter has a SONAME of its own. Its
# functions are only for the linker: the loader takes each from mxpred. musl ignores filters, and glibc before 2.32
# crashes when dlopen meets one, so they get links.
has_filters() { getconf GNU_LIBC_VERSION 2>/dev/null | grep -Eq ' (2\.(3[2-9]|[4-9][0-9])|[3-9])'; }

for name in $libraries; do
    rm -f "$lib/$name"
    if has_filters; then
        nm -D --defined-only "$lib/$soname" |
            awk -v name="$name" 'name ~ /predict/ || $3 !~ /^Java_/ { print "void " $3 "(void) { __builtin_trap(); }" }' |
            ${CC:-cc} -x c - -shared -fPIC -nostdlib -s -o "$lib/$name" -Wl,-soname,"$name",--filter,"$soname",-rpath,'$ORIGIN'
    else
        ln -s "$soname" "$lib/$name"
    fi
done
ln -sf mxpred.pc "$lib/pkgconfig/mxnet.pc"
