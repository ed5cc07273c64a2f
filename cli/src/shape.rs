//! The values of `--shape`.

use std::fmt;
use std::iter::successors;
use std::str::FromStr;

use coc_core::limits::MAX_EXTENT;

const FORM: &str = "expected MxKxN, such as 512x2048x4096 or 1..512x2048x4096, or MxN for a plain collective";

/// The extents of a rank's product. A plain collective's whole tensor is `[m, n]`, and its `k` is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mkn {
    pub m: usize,
    pub k: usize,
    pub n: usize,
}

impl fmt::Display for Mkn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}x{}", self.m, self.k, self.n)
    }
}

/// One shape, or a sweep of them.
#[derive(Clone)]
pub struct Shapes {
    pub all: Vec<Mkn>,
    pub has_k: bool,
}

impl FromStr for Shapes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut extents: Vec<_> = text.split(['x', 'X', '×']).map(doublings).collect::<Result<_, _>>()?;
        let has_k = extents.len() != 2;
        if !has_k {
            extents.insert(1, vec![0]);
        }
        let [ms, ks, ns] = &extents[..] else { return Err(FORM.to_owned()) };
        let mut all = Vec::new();
        for &k in ks {
            for &n in ns {
                all.extend(ms.iter().map(|&m| Mkn { m, k, n }));
            }
        }
        Ok(Self { all, has_k })
    }
}

/// An extent; or for `FIRST..LAST`, the first, its doublings and the last.
fn doublings(text: &str) -> Result<Vec<usize>, String> {
    let extent = |text: &str| match text.trim().parse::<u128>() {
        Ok(extent) if extent <= MAX_EXTENT as u128 => Ok(extent as usize),
        Ok(_) => Err(format!("it is too large for memory: an extent can be at most {MAX_EXTENT}")),
        Err(_) => Err(FORM.to_owned()),
    };
    let Some((first, last)) = text.split_once("..") else { return Ok(vec![extent(text)?]) };
    let (first, last) = (extent(first)?, extent(last)?);
    if !(1..=last).contains(&first) {
        return Err(format!("the range {text} doubles, so it must start at 1 or more and cannot fall"));
    }
    Ok(successors(Some(first), |&extent| (extent < last).then(|| last.min(2 * extent))).collect())
}
