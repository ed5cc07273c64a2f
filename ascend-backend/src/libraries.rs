//! Huawei's libraries, and their errors as ours.

use atb_sys::Atb;
use atb_sys::acl::Acl;
use atb_sys::aclnn::Aclnn;
use atb_sys::hccl::Hccl;
use coc_core::{Error, ErrorKind, Result};

pub struct Libraries {
    pub acl: Acl,
    pub aclnn: Aclnn,
    pub atb: Atb,
    pub hccl: Hccl,
}

impl Libraries {
    pub fn load() -> Result<Self> {
        let acl = Acl::load().map_err(unavailable)?;
        let (atb, hccl) = (Atb::load().map_err(unavailable)?, Hccl::load(&acl).map_err(unavailable)?);
        Ok(Self { atb, hccl, aclnn: Aclnn::load(&acl).map_err(unavailable)?, acl })
    }

    /// The number of visible devices, which is not 0.
    pub fn device_count(&self) -> Result<usize> {
        match self.acl.device_count().map_err(unavailable)? {
            0 => Err(Error::unavailable("no Ascend device is visible; see ASCEND_RT_VISIBLE_DEVICES")),
            count => Ok(count as usize),
        }
    }
}

fn unavailable(error: atb_sys::Error) -> Error {
    Error::unavailable(error.to_string())
}

pub trait Checked<T> {
    fn checked(self) -> Result<T>;
}

impl<T> Checked<T> for atb_sys::Result<T> {
    fn checked(self) -> Result<T> {
        self.map_err(|error| {
            let kind = if error.is_out_of_memory() { ErrorKind::OutOfMemory } else { ErrorKind::Backend };
            Error::new(kind, error.to_string())
        })
    }
}
