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

build_cuda_stand_ins() {
    local out=$1 here=tests/stand-ins/cuda kernels=cuda-backend/src/kernels
    local flags=(-isystem "$headers/nvidia/cu13/include" -isystem "$headers/nvidia/nccl/include" -lcoc-stand-in)
    build_common "$out"
    build_library "$out/libcuda.so.1" -O2 -I$kernels $here/driver.cpp $here/kernels.cpp "${flags[@]}"
    flags+=(-l:libcuda.so.1)
    build_library "$out/libcublasLt.so.13" $here/cublaslt.cpp "${flags[@]}"
    build_library "$out/libnvrtc.so.13" -DKERNEL_SOURCE="\"$kernels/kernels.cu\"" $here/nvrtc.cpp "${flags[@]}"
    build_library "$out/libnccl.so.2" $here/nccl.cpp "${flags[@]}"
}

prepare_once cuda-headers fetch_cuda_headers "${nvidia_wheels[@]}"
headers=$prepared
prepare_once cuda-stand-ins build_cuda_stand_ins tests/stand-ins/{common,cuda} cuda-backend/src/kernels/kernels.cu
export COC_CUDA_LIBRARY_PATH=$prepared
