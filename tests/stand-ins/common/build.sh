#!/usr/bin/env bash
# Sourced by scripts/simulate for each vendor's prepare.sh, in the repository's root.

# prepare_once NAME FUNCTION INPUT...
# Sets `prepared` to a folder that `FUNCTION FOLDER` has filled. It does so once for each content of the
# inputs, which are files, folders or plain words, however many processes ask at the same time.
prepare_once() {
    local name=$1 fill=$2 input key
    shift 2
    key=$(for input in "$@"; do
        if [[ -e $input ]]; then find "$input" -type f -print0 | sort -z | xargs -0 sha256sum; else echo "$input"; fi
    done | sha256sum | cut -c1-16)
    prepared=$COC_TOOLS_DIR/$name-$key
    [[ ! -e $prepared/.complete ]] || return 0
    (
        flock 8
        [[ ! -e $prepared/.complete ]] || exit 0
        echo "preparing $name in $prepared" >&2
        rm -rf "$prepared"
        mkdir "$prepared"
        "$fill" "$prepared" >&2
        touch "$prepared/.complete"
    ) 8>"$prepared.lock"
}

compile() {
    "${CXX:-c++}" -std=c++17 -O1 -g1 -Wall -Wextra -Werror -fPIC -pthread -Itests/stand-ins "$@"
}

# build_library FOLDER/SONAME ARGUMENT...
# The library finds its neighbours, and is never unloaded, since device threads run its code.
build_library() {
    local output=$1
    shift
    compile -shared -o "$output" -L"${output%/*}" \
        -Wl,-soname,"${output##*/}",-rpath,\$ORIGIN,-z,nodelete,-z,defs,-Bsymbolic "$@"
}

# build_common FOLDER ARGUMENT...
# Builds what the other libraries of the folder link with -lcoc-stand-in.
build_common() {
    local folder=$1
    shift
    build_library "$folder/libcoc-stand-in.so" -O2 -ftree-vectorize -fvect-cost-model=dynamic \
        tests/stand-ins/common/*.cpp "$@"
}
