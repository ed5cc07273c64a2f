//! Libraries that are absent, or not what they should be.

use std::path::Path;
use std::{env, fs};

use atb_sys::acl::Acl;
use atb_sys::aclnn::Aclnn;
use atb_sys::hccl::Hccl;
use atb_sys::{Atb, Error};

use crate::harness::{atb_home, expect_success, role, start};

fn load_all() -> Result<(), Error> {
    let acl = Acl::load()?;
    Hccl::load(&acl)?;
    Aclnn::load(&acl)?;
    Atb::load().map(drop)
}

/// Copies a library to `home`, with one symbol misspelled.
fn without_symbol(from: &Path, home: &Path, file: &str, symbol: &str) {
    let mut bytes = fs::read(from.join(file)).unwrap();
    let places: Vec<_> = (0..bytes.len()).filter(|&at| bytes[at..].starts_with(symbol.as_bytes())).collect();
    assert!(!places.is_empty());
    places.into_iter().for_each(|at| bytes[at + symbol.len() - 1] = b'#');
    fs::create_dir_all(home.join(file).parent().unwrap()).unwrap();
    fs::write(home.join(file), bytes).unwrap();
}

#[test]
fn each_fault_is_an_error_that_gives_the_path() {
    if let Some(expected) = role() {
        let error = load_all().unwrap_err();
        assert!(matches!(error, Error::Load { .. }) && error.to_string().contains(&expected), "{error}");
        return;
    }
    load_all().unwrap();
    let folder = tempfile::tempdir().unwrap();
    let expect = |variable: &str, home: &Path, message: &str| {
        let message = message.replace('~', home.to_str().unwrap());
        expect_success(vec![start(message, &[(variable, home.as_os_str())])]);
    };
    expect("ATB_HOME_PATH", "".as_ref(), "$ATB_HOME_PATH/lib/libatb.so: ATB_HOME_PATH is not set");
    expect(
        "ASCEND_HOME_PATH",
        "".as_ref(),
        "$ASCEND_HOME_PATH/lib64/libascendcl.so: ASCEND_HOME_PATH is not set",
    );
    expect("ATB_HOME_PATH", folder.path(), "~/lib/libatb.so: cannot open shared object file");
    expect("ASCEND_HOME_PATH", folder.path(), "~/lib64/libascendcl.so: cannot open shared object file");

    without_symbol(&atb_home(1), folder.path(), "lib/libatb.so", "GetAtbVersion");
    expect("ATB_HOME_PATH", folder.path(), "~/lib/libatb.so: its C++ ABI is unknown");
    without_symbol(&atb_home(0), folder.path(), "lib/libatb.so", "_ZN3atb16DestroyOperation");
    expect("ATB_HOME_PATH", folder.path(), "~/lib/libatb.so: it lacks the symbol _ZN3atb16DestroyOperation");
    let cann = env::var_os("ASCEND_HOME_PATH").unwrap();
    without_symbol(cann.as_ref(), folder.path(), "lib64/libascendcl.so", "aclrtMalloc");
    expect("ASCEND_HOME_PATH", folder.path(), "~/lib64/libascendcl.so: it lacks the symbol aclrtMalloc");
}
