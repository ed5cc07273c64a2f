//! Mocked domains. Python runs their ranks, on threads of its own.

use std::time::Duration;

use coc_ops::mock::{Fault, MockDomains};
use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::errors::{count, exception};
use crate::member::{JoinOptions, Member};

type Shape = Option<(usize, usize)>;
/// The fields of `coc_ops.mock.RecordedCall`.
type Record = (&'static str, Option<&'static str>, Shape, Shape, Shape, Option<&'static str>, bool);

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

    fn calls(&self, rank: &Bound<'_, PyAny>) -> PyResult<Vec<Record>> {
        let rank = count("rank", rank)?;
        let calls = self.0.lock().calls(rank).into_iter().map(|call| {
            let (dtype, error) = (call.dtype.map(|dtype| dtype.name()), call.error.map(|kind| kind.name()));
            let [input, weight, output] = [call.input, call.weight, call.output].map(|it| it.map(Into::into));
            (call.op.name(), dtype, input, weight, output, error, call.preparing)
        });
        Ok(calls.collect())
    }
}
