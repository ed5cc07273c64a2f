//! Mocked domains. Python runs their ranks, on threads of its own.

use std::time::Duration;

use coc_ops::mock::{Fault, MockDomains, RecordedCall};
use coc_ops::{DType, ErrorKind};
use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::errors::{count, exception};
use crate::member::{JoinOptions, Member};

type Shape = Option<(usize, usize)>;

/// The fields of `coc_ops.mock.RecordedCall`.
#[derive(IntoPyObject)]
struct Record<'py> {
    op: &'static str,
    dtype: Option<&'static str>,
    input: Shape,
    weight: Shape,
    output: Shape,
    error: Option<&'static str>,
    preparing: bool,
    output_dtype: Option<&'static str>,
    gated: bool,
    residual: Shape,
    norm_weight: Shape,
    counts: Option<Bound<'py, PyTuple>>,
}

#[pyclass(frozen, module = "coc_ops._native")]
pub struct Mock(Mutex<MockDomains>);

#[pymethods]
impl Mock {
    #[new]
    fn new(size: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self(Mutex::new(MockDomains::new(count("size", size)?))))
    }

    fn inject(
        &self,
        rank: &Bound<'_, PyAny>,
        call: &Bound<'_, PyAny>,
        fault: &str,
        seconds: f64,
    ) -> PyResult<()> {
        let fault = match (fault, Duration::try_from_secs_f64(seconds)) {
            ("delay", Ok(delay)) if !delay.is_zero() => Fault::Delay(delay),
            ("drop", Ok(Duration::ZERO)) => Fault::Drop,
            ("fail", Ok(Duration::ZERO)) => Fault::Fail,
            _ => {
                return Err(PyValueError::new_err(format!(
                    "a fault is drop, fail, or delay with seconds above 0, not {fault:?} with {seconds} seconds"
                )));
            }
        };
        let (rank, call) = (count("rank", rank)?, count("call", call)?);
        let mut domains = self.0.lock();
        *domains = domains.clone().inject(rank, call, fault);
        Ok(())
    }

    fn members(&self, options: &JoinOptions) -> PyResult<Vec<Member>> {
        let domains = self.0.lock().domains();
        domains.map_err(exception)?.into_iter().map(|it| Member::new(Ok(it), options, None)).collect()
    }

    fn calls<'py>(&self, rank: &Bound<'py, PyAny>) -> PyResult<Vec<Record<'py>>> {
        let (py, rank) = (rank.py(), count("rank", rank)?);
        let calls = self.0.lock().calls(rank);
        let record = |call: RecordedCall| {
            Ok(Record {
                op: call.op.name(),
                dtype: call.dtype.map(DType::name),
                input: call.input.map(Into::into),
                weight: call.weight.map(Into::into),
                output: call.output.map(Into::into),
                error: call.error.map(ErrorKind::name),
                preparing: call.preparing,
                output_dtype: call.output_dtype.filter(|&own| Some(own) != call.dtype).map(DType::name),
                gated: call.gated,
                residual: call.residual.map(Into::into),
                norm_weight: call.norm_weight.map(Into::into),
                counts: call.counts.map(|counts| PyTuple::new(py, counts)).transpose()?,
            })
        };
        calls.into_iter().map(record).collect()
    }
}
