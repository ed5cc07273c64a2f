#!/usr/bin/env bash
# Sourced by scripts/simulate: lays out Huawei's real headers and the stand-in libraries as CANN and
# ATB are installed. COC_STAND_IN_CXX_ABI picks libatb's C++ ABI (default 1).

fetch_ascend_headers() {
    local atb=mindspore/include/mindspore/ccsrc/plugin/device/ascend/llm_boost/atb/include
    local cann=torch_npu/include/third_party
    use_python
    scripts/fetch-from-wheel mindspore==2.7.0 "$1/wheels" "$atb/atb/*"
    scripts/fetch-from-wheel torch-npu==2.7.1 "$1/wheels" "$cann/acl/inc/*" "$cann/hccl/inc/*"
    mkdir "$1/cann"
    ln -s "wheels/$atb" "$1/atb"
    ln -s "../wheels/$cann" "../wheels/$cann/acl/inc/acl" "../wheels/$cann/hccl/inc/hccl" "$1/cann"
}

build_ascend() {
    local source=tests/stand-ins/ascend lib=$1/cann/lib64 abi
    local flags=(-isystem "$ascend_headers/cann" -isystem "$ascend_headers/atb" "-L$lib")
    mkdir -p "$lib"
    ln -s "$ascend_headers/cann" "$1/cann/include"
    build_common "$lib"
    build_library "$lib/libascendcl.so" "${flags[@]}" $source/acl.cpp $source/acl_graphs.cpp -lcoc-stand-in
    build_library "$lib/libhccl.so" "${flags[@]}" $source/hccl.cpp -lascendcl -lcoc-stand-in
    build_library "$lib/libopapi.so" "${flags[@]}" $source/aclnn*.cpp -lascendcl -lcoc-stand-in
    ln -s libopapi.so "$lib/libnnopbase.so"
    build_library "$lib/liblcal.so" "${flags[@]}" $source/lcal.cpp -lascendcl -lcoc-stand-in
    for abi in 0 1; do
        mkdir -p "$1/atb/cxx_abi_$abi/lib"
        ln -s "$ascend_headers/atb" "$1/atb/cxx_abi_$abi/include"
        build_library "$1/atb/cxx_abi_$abi/lib/libatb.so" "${flags[@]}" -D_GLIBCXX_USE_CXX11_ABI=$abi \
            $source/atb*.cpp -llcal -lascendcl -lcoc-stand-in
    done
}

prepared=
prepare_once ascend-headers fetch_ascend_headers "$(declare -f fetch_ascend_headers)"
ascend_headers=$prepared
prepare_once ascend build_ascend "${ascend_headers##*/}" "${CXX:-c++}" tests/stand-ins/common tests/stand-ins/ascend

export ASCEND_HOME_PATH=$prepared/cann
export ATB_HOME_PATH=$prepared/atb/cxx_abi_${COC_STAND_IN_CXX_ABI:-1}
export LD_LIBRARY_PATH=$ATB_HOME_PATH/lib:$ASCEND_HOME_PATH/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
