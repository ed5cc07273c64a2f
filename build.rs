//! Records what is built in, and refuses a target that cannot work.

use std::env;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let var = |name: &str| env::var(name).unwrap_or_default();
    let target = var("TARGET");
    let features: Vec<_> = ["ascend", "cuda", "mpi"]
        .into_iter()
        .filter(|feature| env::var_os(format!("CARGO_FEATURE_{}", feature.to_uppercase())).is_some())
        .collect();

    if var("CARGO_CFG_TARGET_POINTER_WIDTH") != "64" || var("CARGO_CFG_TARGET_ENDIAN") != "little" {
        println!("cargo::error=coc-ops needs a 64-bit little-endian target, which {target} is not");
    }
    // The vendors' libraries exist only there, and a static musl binary cannot load any.
    if !features.is_empty() && (var("CARGO_CFG_TARGET_OS") != "linux" || var("CARGO_CFG_TARGET_ENV") != "gnu")
    {
        println!("cargo::error=the features {features:?} need Linux with glibc, but the target is {target}");
    }
    println!("cargo::rustc-env=COC_BUILD_TARGET={target}");
    println!("cargo::rustc-env=COC_BUILD_FEATURES={}", features.join(","));
}
