//! Every `__syncthreads` of the kernels is needed, and the tests would notice its loss.

use crate::kernels::{Make, WRONG_RESULT, compare_with_cpu};
use crate::quant_job::{QuantJob, W4A8};
use crate::support::{VIOLATION, alone, assert_passed, cuda, role, this_test};

const SOURCES: [(&str, &str); 4] = [
    ("common.cu", include_str!("../../cuda-backend/src/kernels/common.cu")),
    ("kernels.cu", include_str!("../../cuda-backend/src/kernels/kernels.cu")),
    ("conversions.cu", include_str!("../../cuda-backend/src/kernels/quantised/conversions.cu")),
    ("few_rows.cu", include_str!("../../cuda-backend/src/kernels/quantised/few_rows.cu")),
];

/// Launches that together need every barrier. Each should have several warps in a block, and more than 16 blocks'
/// work, so that some block goes round its loop twice.
const WORKLOAD: &[Make] = &[|maker| maker.long_softmax(), |maker| maker.long_norm()];
const QUANTISED_WORKLOAD: QuantJob = QuantJob { k: 1056, n: 288, ..W4A8 };

fn barriers() -> impl Iterator<Item = String> {
    let has_barrier = |line: &str| line.split("//").next().unwrap().contains("__syncthreads");
    SOURCES.into_iter().flat_map(move |(file, source)| {
        let lines = (1..).zip(source.lines()).filter(move |(_, line)| has_barrier(line));
        lines.map(move |(number, _)| format!("{file}:{number}"))
    })
}

#[test]
fn leaving_out_any_barrier_gives_a_wrong_result_or_a_violation() {
    if role().is_some() {
        for &make in WORKLOAD {
            compare_with_cpu(make, 6, []);
        }
        return QUANTISED_WORKLOAD.check(&alone(cuda()).unwrap(), 2);
    }
    let workload = || {
        let mut command = this_test("workload");
        command.env("COC_STAND_IN_MULTIPROCESSORS", "1");
        command
    };
    assert_passed(&workload().output().unwrap());
    assert!(barriers().count() > 0);
    for barrier in barriers() {
        let output = workload().env("COC_STAND_IN_SKIP_BARRIER", &barrier).output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(VIOLATION) || errors.contains(WRONG_RESULT),
            "the barrier at {barrier} is needless, or the workload lacks a launch that needs it\n{errors}"
        );
    }
}
