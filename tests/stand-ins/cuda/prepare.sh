#!/usr/bin/env bash
# Sourced by scripts/simulate: builds the stand-ins for CUDA against NVIDIA's headers, and points the backend at them.
# shellcheck source=tests/stand-ins/common/build.sh
source tests/stand-ins/common/build.sh

# What PyTorch 2.11 pins.
nvidia_wheels=(
    nvidia-cuda-runtime==13.0.96 nvidia-cuda-crt==13.0.88 nvidia-cuda-cccl==13.0.85
    nvidia-cuda-nvrtc==13.0.88 nvidia-cublas==13.1.0.3 nvidia-nccl-cu13==2.28.9
)

fetch_cuda_headers() {
    local wheel
    use_python
    for wheel in "${nvidia_wheels[@]}"; do
        scripts/fetch-from-wheel "$wheel" "$1" '*/include/*'
    done
}

# Prints OFFER(NAME, MAX_THREADS) for each kernel of the source on its input.
list_kernels() {
    local head bound name='([a-z0-9_]+)\([^()]*\) *$' launch_bounds='__launch_bounds__\(([^,)]+)'
    "${CXX:-c++}" -E -P -x c++ - | tr '\n' ' ' | grep -oE '__global__[^{]*' | while read -r head; do
        bound=kMaxBlockThreads
        [[ ! $head =~ $launch_bounds ]] || bound=${BASH_REMATCH[1]}
        [[ $head =~ $name ]]
        echo "OFFER(${BASH_REMATCH[1]}, $bound)"
    done
}

# Compiles CUDA C++ for the host. It is linked apart, since accesses.cpp replaces the sanitizer's library.
compile_kernels() {
    compile -c -O2 -fno-strict-aliasing -Wno-unknown-pragmas -fsanitize=alignment,bounds -fno-sanitize-recover=all "$@"
}

# Builds the kernels' library in a folder. A .cu file there takes the place of the backend's.
build_kernels() {
    compile_kernels -o "$1/kernels.o" -I"$1" -Icuda-backend/src/kernels -isystem "$headers/nvidia/cu13/include" \
        tests/stand-ins/cuda/kernels.cpp
    build_library "$1/libcoc-kernels.so" "$1/kernels.o" -lcoc-blocks -lcoc-stand-in
}

build_cuda_stand_ins() {
    local out=$1 here=tests/stand-ins/cuda kernels=cuda-backend/src/kernels name
    local includes=(-isystem "$headers/nvidia/cu13/include" -isystem "$headers/nvidia/nccl/include")
    local flags=("${includes[@]}" -lcoc-stand-in)
    build_common "$out"
    # With both vendors' stand-ins a process may load Ascend's copy of the common library, so these stay out of it.
    build_library "$out/libcoc-blocks.so" -O2 -fno-semantic-interposition \
        $here/{accesses,fibre,grid,launch,links,relaxed,shared_memory,spinning,tensor_cores}.cpp -lcoc-stand-in
    cat $kernels/{common,kernels,peer}.cu >"$out/floats.cu"
    cat $kernels/{common,quantised/conversions,quantised/few_rows}.cu >"$out/quantised.cu"
    cat "$out"/*.cu | list_kernels >"$out/kernel_list.h"
    build_kernels "$out"
    build_library "$out/libcuda.so.1" -O2 $here/{driver,ipc}.cpp "${flags[@]}" -lcoc-kernels -lcoc-blocks
    flags+=(-l:libcuda.so.1)
    for name in specimens peer_specimens; do
        compile_kernels -o "$out/$name.o" -O0 $here/$name.cpp "${includes[@]}"
        compile -o "$out/$name" "$out/$name.o" -L"$out" -Wl,-rpath,\$ORIGIN -lcoc-blocks "${flags[@]}"
    done
    build_library "$out/libcublasLt.so.13" -O2 $here/{cublaslt,code_products}.cpp "${flags[@]}"
    build_library "$out/libnvrtc.so.13" -DSOURCES="\"$out\"" $here/nvrtc.cpp "${flags[@]}"
    build_library "$out/libnccl.so.2" $here/nccl.cpp "${flags[@]}"
}

prepare_once cuda-headers fetch_cuda_headers "${nvidia_wheels[@]}"
headers=$prepared
prepare_once cuda-stand-ins build_cuda_stand_ins tests/stand-ins/{common,cuda} cuda-backend/src/kernels/{,*/}*.cu
export COC_CUDA_LIBRARY_PATH=$prepared
