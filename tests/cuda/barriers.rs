//! Every `__syncthreads` of the kernels is needed, and the tests would notice its loss.

use crate::kernels::{Make, WRONG_RESULT, compare_with_cpu};
use crate::support::{VIOLATION, assert_passed, role, this_test};

const SOURCE: &str = include_str!("../../cuda-backend/src/kernels/common.cu");

/// Launches that together need every barrier. Each should have several warps in a block, and more than 16 blocks'
/// work, so that some block goes round its loop twice.
const WORKLOAD: &[Make] = &[|maker| maker.long_softmax(), |maker| maker.long_norm()];

fn barrier_lines() -> Vec<usize> {
    let has_barrier = |line: &str| line.split("//").next().unwrap().contains("__syncthreads");
    (1..).zip(SOURCE.lines()).filter(|(_, line)| has_barrier(line)).map(|(number, _)| number).collect()
}

#[test]
fn leaving_out_any_barrier_gives_a_wrong_result_or_a_violation() {
    if role().is_some() {
        for &make in WORKLOAD {
            compare_with_cpu(make, 6, []);
        }
        return;
    }
    let workload = || {
        let mut command = this_test("workload");
        command.env("COC_STAND_IN_MULTIPROCESSORS", "1");
        command
    };
    assert_passed(&workload().output().unwrap());
    let lines = barrier_lines();
    assert!(!lines.is_empty());
    for line in lines {
        let output =
            workload().env("COC_STAND_IN_SKIP_BARRIER", format!("common.cu:{line}")).output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(VIOLATION) || errors.contains(WRONG_RESULT),
            "the barrier on line {line} of kernels.cu is needless, or WORKLOAD lacks a launch that needs it\n{errors}"
        );
    }
}
