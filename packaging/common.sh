# shellcheck shell=sh
# What the scripts for other systems share. They run in the project's root, with the variables of archives.mk.
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Usage: build TARGET CRATE_TYPES [ARGUMENT OF CARGO...]. Sets `built` to the folder of the libraries.
build() {
    target=$1 types=$2
    shift 2
    # shellcheck disable=SC2086
    $CARGO rustc --locked --lib --crate-type "$types" --profile "$PROFILE" --target "$target" $CARGO_FLAGS "$@"
    # shellcheck disable=SC2034,SC2059
    built=$(printf "$BUILT" "$target")
}

# Usage: add_licences FOLDER TARGET...
add_licences() {
    folder=$1
    shift
    mkdir -p "$folder"
    cp LICENSE "$folder"
    ZIG='' packaging/notices.sh mxpred "$@" >"$folder/THIRD-PARTY.txt"
}

# Usage: pack FOLDER OUTPUT
pack() {
    rm -f "$2"
    mkdir -p "$(dirname "$2")"
    (cd "$1" && zip -qrX "$work/packed.zip" .)
    mv "$work/packed.zip" "$2"
}
