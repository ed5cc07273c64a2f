//! The library's reader of checkpoints, for `coc_ops.torch.load`.

use std::collections::BTreeMap;

use coc_ops::layers::{self, StoredLinear};
use coc_ops::{Backend, Context, DType, Domain, ErrorKind, Op, Result, WeightLayout};
use pyo3::prelude::*;

use crate::errors::exception;
use crate::importer::Importer;
use crate::member::{Member, parse_device};
use crate::prepared::PreparedWeight;
use crate::wait::wait;

/// A dimension, and the start and the end of the range that is kept of it.
type Part = (usize, usize, usize);

/// A shape, and the dtype if that is a float which can be read.
type Header = (Vec<usize>, Option<&'static str>);

#[pyclass(frozen, module = "coc_ops._native")]
pub struct Checkpoint {
    stored: layers::Checkpoint,
    /// Floats are read into host memory. Using the rank's own context for that would settle its device.
    host: Context,
}

#[pymethods]
impl Checkpoint {
    #[new]
    fn new(py: Python<'_>, path: &str) -> PyResult<Self> {
        wait(py, || {
            let alone = Domain::threads(1)?.remove(0);
            let host = Context::builder().backend(Backend::Cpu).threads(1).join(alone)?;
            Ok(Self { stored: layers::Checkpoint::open(path)?, host })
        })
    }

    fn tensors(&self) -> PyResult<BTreeMap<&str, Header>> {
        let describe = |name| {
            let tensor = self.stored.tensor(name).map_err(exception)?;
            Ok((name, (tensor.shape().to_vec(), tensor.dtype().map(|dtype| dtype.name()))))
        };
        self.stored.names().map(describe).collect()
    }

    /// Fills the host tensor `target` with the tensor `name`, or with a `part` of it.
    fn read(&self, name: &str, part: Option<Part>, target: &Bound<'_, PyAny>) -> PyResult<()> {
        let mut importer = Importer::new(target.py())?;
        let (_source, elements) = importer.import(target, true)?;
        wait(target.py(), || {
            let mut tensor = self.stored.tensor(name)?;
            if let Some((dim, start, end)) = part {
                tensor = tensor.narrow(dim, start..end)?;
            }
            // SAFETY: `_source` keeps the elements, which were imported for writing, and a CPU context queues nothing.
            tensor.load_into(&self.host, unsafe { elements.view()?.assume_mut() })
        })
    }

    /// The output and the input features of the linear `name`, and whether it is quantised.
    fn linear(&self, name: &str) -> PyResult<(usize, usize, bool)> {
        let linear = self.stored.linear(name).map_err(exception)?;
        Ok((linear.n(), linear.k(), linear.is_quantised()))
    }

    fn input_shard(&self, name: &str, ranks: usize, rank: usize) -> PyResult<(usize, usize)> {
        let shard = self.stored.linear(name).map_err(exception)?.input_shard(ranks, rank);
        Ok((shard.start, shard.end))
    }

    /// Whether one product can compute the outputs of all these linears.
    fn can_join(&self, names: Vec<String>) -> PyResult<bool> {
        match self.joined(&names, None) {
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(false),
            joined => joined.map(|_| true).map_err(exception),
        }
    }

    /// The same `part` of each of the quantised linears, joined and prepared on `device`.
    fn prepare(
        &self,
        py: Python<'_>,
        member: &Member,
        device: &str,
        names: Vec<String>,
        part: Option<Part>,
    ) -> PyResult<PreparedWeight> {
        let (deferred, device) = (member.deferred()?, parse_device(device)?);
        let weight = wait(py, || {
            self.joined(&names, part)?.prepare(&*deferred.context(Op::PureMatmul, device)?, DType::F32)
        })?;
        Ok(PreparedWeight::new(weight, WeightLayout::Nk, None))
    }
}

impl Checkpoint {
    fn joined(&self, names: &[String], part: Option<Part>) -> Result<StoredLinear<'_>> {
        let narrowed = |name: &String| {
            let linear = self.stored.linear(name)?;
            match part {
                None => Ok(linear),
                Some((0, start, end)) => linear.narrow_outputs(start..end),
                Some((_, start, end)) => linear.narrow_inputs(start..end),
            }
        };
        StoredLinear::join(names.iter().map(narrowed).collect::<Result<Vec<_>>>()?)
    }
}
