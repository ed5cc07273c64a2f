//! The numbers of the dtypes, which no binding takes from a header.

use std::io::Write;
use std::process::{Command, Stdio};
use std::{env, path::Path};

use atb_sys::{DataType, hccl};

#[test]
fn they_are_those_of_huaweis_headers() {
    let mut source = String::from("#include <acl/acl.h>\n#include <hccl/hccl_types.h>\n");
    for (acl_name, dtype, hccl_name, number) in [
        ("INT8", DataType::INT8, "INT8", hccl::INT8),
        ("INT16", DataType::INT16, "INT16", hccl::INT16),
        ("INT32", DataType::INT32, "INT32", hccl::INT32),
        ("INT64", DataType::INT64, "INT64", hccl::INT64),
        ("FLOAT16", DataType::FLOAT16, "FP16", hccl::FP16),
        ("BF16", DataType::BF16, "BFP16", hccl::BFP16),
        ("FLOAT", DataType::FLOAT, "FP32", hccl::FP32),
    ] {
        source += &format!(
            "static_assert(ACL_{acl_name} == {} && HCCL_DATA_TYPE_{hccl_name} == {number});\n",
            dtype.0
        );
    }
    let headers = Path::new(&env::var_os("ASCEND_HOME_PATH").unwrap()).join("include");
    let mut compiler = Command::new(env::var_os("CXX").unwrap_or("c++".into()))
        .args(["-std=c++17", "-fsyntax-only", "-xc++", "-", "-isystem"])
        .arg(headers)
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success());
}
