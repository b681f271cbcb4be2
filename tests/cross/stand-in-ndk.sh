#!/bin/sh
# Makes a folder that passes for an NDK when linking: Rust's own LLD, with empty system libraries. What it links has the
# layout of the real thing, but does not name Android's libraries, and so cannot run.   Usage: stand-in-ndk.sh FOLDER
set -eu
tools=$1/toolchains/llvm/prebuilt/stand-in/bin
mkdir -p "$tools" "$1/lib"
echo 'Pkg.Revision = 27.0.0' >"$1/source.properties"
for name in c m dl log unwind; do printf '!<arch>\n' >"$1/lib/lib$name.a"; done

for target in aarch64-linux-android armv7a-linux-androideabi x86_64-linux-android; do
    cat >"$tools/${target}21-clang" <<END
#!/bin/sh
for argument; do
    shift
    case \$argument in
    -m64 | -march=* | -nodefaultlibs) ;;
    -Wl,*) set -- "\$@" \$(echo "\${argument#-Wl,}" | tr , ' ') ;;
    *) set -- "\$@" "\$argument" ;;
    esac
done
exec "$(rustc --print target-libdir)/../bin/rust-lld" -flavor gnu -L"$1/lib" "\$@"
END
    chmod +x "$tools/${target}21-clang"
done
