#!/usr/bin/env bash
# Sourced by CI steps and scripts: installs what they need, once.

# Downloads and tool environments live outside the checkout, so that several checkouts share them.
COC_TOOLS_DIR=${COC_TOOLS_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/coc-ops-tools}
mkdir -p "$COC_TOOLS_DIR"

# Installs the given requirements into the tools' Python environment and puts it on PATH.
use_python() {
    local venv=$COC_TOOLS_DIR/venv
    (
        flock 9
        [[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
        (($# == 0)) || "$venv/bin/pip" install --quiet "$@"
    ) 9>"$COC_TOOLS_DIR/venv.lock"
    export PATH=$venv/bin:$PATH
}

# Installs those of the given Debian packages that are missing.
use_debian() {
    local package missing=() as_root=()
    for package in "$@"; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || as_root=(sudo)
    (
        flock 9
        "${as_root[@]}" apt-get update -qq
        "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
            apt-get install -qq -y --no-install-recommends "${missing[@]}" >/dev/null
    ) 9>"$COC_TOOLS_DIR/apt.lock"
}

# PyTorch and transformers: the reference for results, and a peer for timings.
use_torch() {
    use_python --no-compile torch==2.11.0 transformers numpy safetensors "$@"
    # Only what is imported gets compiled, and must be kept: compiling it takes each process many seconds.
    unset PYTHONDONTWRITEBYTECODE
    export PYTHONPYCACHEPREFIX=$COC_TOOLS_DIR/bytecode
}

# llama.cpp, a peer for timings: its library, compiled for this processor, with Python bindings and its converter.
# `pip install` would compile much more, and leave the converter out. Arguments are further requirements.
use_llama_cpp() {
    local name=llama_cpp_python-0.3.38
    export LLAMA_CPP_DIR=$COC_TOOLS_DIR/$name/vendor/llama.cpp
    use_torch cmake ninja diskcache sentencepiece "$@"
    (
        flock 9
        if [[ ! -d $LLAMA_CPP_DIR ]]; then
            pip download --quiet --no-deps --no-binary llama-cpp-python -d "$COC_TOOLS_DIR" "${name/-/==}"
            tar -xf "$COC_TOOLS_DIR/$name.tar.gz" -C "$COC_TOOLS_DIR"
        fi
        [[ ! -e $LLAMA_CPP_DIR/build/bin/libllama.so ]] || exit 0
        echo "compiling llama.cpp, which takes minutes" >&2
        cd "$LLAMA_CPP_DIR" || exit
        cmake -B build -G Ninja --log-level=ERROR -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DBUILD_SHARED_LIBS=ON \
            -DCMAKE_{C,CXX}_FLAGS=-w -DLLAMA_BUILD_{COMMON,TOOLS,EXAMPLES,TESTS,SERVER,APP}=OFF >&2
        cmake --build build --target llama --parallel "$(nproc)" -- --quiet >&2
    ) 9>"$COC_TOOLS_DIR/$name.lock"
    export PYTHONPATH=$COC_TOOLS_DIR/$name${PYTHONPATH:+:$PYTHONPATH} LLAMA_CPP_LIB_PATH=$LLAMA_CPP_DIR/build/bin
}

# Makes cargo build for 64-bit Arm, and run what it builds under qemu. Needs Debian and micromamba.
use_aarch64() {
    local target=aarch64-unknown-linux-gnu rust=1.94.0 toolchain=$COC_TOOLS_DIR/rust-aarch64
    use_debian qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
    if [[ ! -d $toolchain/lib/rustlib/$target ]]; then
        command -v micromamba >/dev/null || {
            echo "micromamba is needed to install Rust for $target" >&2
            exit 1
        }
        micromamba create -q -y -p "$toolchain" -c conda-forge "rust=$rust" "rust-std-$target=$rust"
    fi
    export PATH=$toolchain/bin:$PATH CARGO_BUILD_TARGET=$target
    # Another compiler would invalidate the host's build products.
    export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-target}/aarch64
    export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
    export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu"
}
