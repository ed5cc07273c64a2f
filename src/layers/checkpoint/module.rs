//! The tensors whose names start with one linear's.

use std::collections::BTreeMap;
use std::ops::Bound;

use super::Checkpoint;
use super::read::Source;
use crate::{Error, Result};

/// Those that nothing has taken yet, by the rest of their names.
pub(super) struct Module<'a> {
    prefix: String,
    tensors: BTreeMap<&'a str, Source<'a>>,
}

impl<'a> Module<'a> {
    /// All but the bias, which is no part of the weight.
    pub fn new(checkpoint: &'a Checkpoint, name: &str) -> Result<Self> {
        let (prefix, mut tensors) = (format!("{name}."), BTreeMap::new());
        for (name, _) in checkpoint.file_of.range::<str, _>((Bound::Included(&*prefix), Bound::Unbounded)) {
            let Some(rest) = name.strip_prefix(&prefix) else { break };
            tensors.insert(rest, checkpoint.tensor(name)?.source);
        }
        tensors.remove("bias");
        if tensors.is_empty() {
            checkpoint.tensor(&format!("{prefix}weight"))?;
        }
        Ok(Self { prefix, tensors })
    }

    /// Whether it is a `weight` of floats and nothing else.
    pub fn is_plain(&self) -> bool {
        self.tensors.len() == 1 && self.tensors.get("weight").is_some_and(|weight| weight.dtype().is_ok())
    }

    /// The first of `names` that it has.
    pub fn take(&mut self, names: &[&str]) -> Result<Source<'a>> {
        names.iter().find_map(|&name| self.tensors.remove(name)).ok_or_else(|| {
            let due = format!("{}{}", self.prefix, names[0]);
            Error::invalid(format!("the quantisation config implies the tensor {due:?}, which is missing"))
        })
    }

    /// The same, for a tensor that may be missing unless it `is_needed`.
    pub fn take_if(&mut self, is_needed: bool, names: &[&str]) -> Result<Option<Source<'a>>> {
        if is_needed { self.take(names).map(Some) } else { Ok(self.take(names).ok()) }
    }

    /// A tensor that is left over may change what the others mean.
    pub fn check_all_taken(&self) -> Result<()> {
        if self.tensors.is_empty() {
            return Ok(());
        }
        let rest = Vec::from_iter(self.tensors.values());
        Err(Error::invalid(format!("no quantisation config accounts for {rest:?}")))
    }
}
