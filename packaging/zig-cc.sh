#!/bin/sh
# Links as cc does, but against the C library that ZIG_TARGET names. ZIG is a Python that has the ziglang package.
exec "$ZIG" -m ziglang cc -target "$ZIG_TARGET" "$@"
