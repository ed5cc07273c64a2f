//! Sharing values between the ranks of a context.

use coc_core::{decode, encode};
use coc_ops::{Context, Error, ErrorKind, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Collective: every rank's value, in rank order.
pub fn all_gather<T: Serialize + DeserializeOwned>(ctx: &Context, own: &T) -> Result<Vec<T>> {
    let other_call = || Error::new(ErrorKind::Mismatch, "a rank sent other bytes than this call gathers");
    ctx.all_gather_bytes(&encode(own))?.iter().map(|bytes| decode(bytes).ok_or_else(other_call)).collect()
}
