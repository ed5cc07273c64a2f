//! Compiles the shim once for each C++ ABI of libatb. Nothing of CANN's is linked.

fn main() {
    println!("cargo::rerun-if-changed=shim");
    #[cfg(feature = "shim")]
    if let Err(message) = shim::compile() {
        println!("cargo::error={message}");
    }
}

#[cfg(feature = "shim")]
mod shim {
    use std::env;
    use std::path::PathBuf;

    /// Each installation's variable, and headers that its `include` folder must hold.
    const INSTALLATIONS: [(&str, &[&str]); 2] = [
        ("ATB_HOME_PATH", &["atb/infer_op_params.h", "atb/operation.h"]),
        ("ASCEND_HOME_PATH", &["acl/acl.h", "hccl/hccl_types.h"]),
    ];

    pub fn compile() -> Result<(), String> {
        if env::var("CARGO_CFG_TARGET_OS").as_deref() != Ok("linux") {
            return Err("Ascend support needs a Linux target: CANN exists for no other".into());
        }
        let includes = find_headers()?;
        for abi in ["0", "1"] {
            let mut build = cc::Build::new();
            build.cpp(true).std("c++17").file("shim/shim.cpp").flag("-fvisibility=hidden");
            build.define("_GLIBCXX_USE_CXX11_ABI", abi);
            build.define("COC_ATB_ENTRY", format!("coc_atb_shim_abi{abi}").as_str());
            // The headers' inline functions are spelled alike in both ABIs. Under one namespace the
            // linker would keep one copy of each, and use it for both layouts.
            build.define("atb", format!("coc_atb_abi{abi}").as_str());
            for folder in &includes {
                build.flag("-isystem").flag(folder);
            }
            build
                .try_compile(&format!("coc_atb_shim_abi{abi}"))
                .map_err(|error| format!("the ATB shim does not compile against {includes:?}: {error}"))?;
        }
        Ok(())
    }

    fn find_headers() -> Result<Vec<PathBuf>, String> {
        let (mut includes, mut faults) = (Vec::new(), Vec::new());
        for (variable, headers) in INSTALLATIONS {
            println!("cargo::rerun-if-env-changed={variable}");
            let Some(home) = env::var_os(variable).filter(|home| !home.is_empty()) else {
                faults.push(format!("{variable} is not set"));
                continue;
            };
            let include = PathBuf::from(home).join("include");
            for header in headers.iter().map(|header| include.join(header)) {
                if header.is_file() {
                    println!("cargo::rerun-if-changed={}", header.display());
                } else {
                    faults.push(format!("{} does not exist (see {variable})", header.display()));
                }
            }
            includes.push(include);
        }
        if faults.is_empty() {
            return Ok(includes);
        }
        Err(format!(
            "Ascend support needs Huawei's headers, but {}. Install the CANN toolkit and NNAL (which holds \
             ATB), and source the set_env.sh of each, usually under /usr/local/Ascend/ascend-toolkit and \
             /usr/local/Ascend/nnal/atb. With no NPU, run the build in a checkout of coc-ops as \
             `scripts/simulate ascend cargo ...`.",
            faults.join(" and ")
        ))
    }
}
