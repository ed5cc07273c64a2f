//! The stand-in answers as ATB's real host code did.

use std::collections::HashMap;
use std::ptr;

use atb_sys::DataType;

use crate::harness::{Device, host_only, shaped};
use crate::raw::{Raw, lcoc};

const ANSWERS: [&str; 6] = ["create", "infer_shape", "setup", "execute", "workspace", "output"];

/// Goes as far as the statuses allow, and notes each answer.
fn ask(raw: &Raw, row: &HashMap<&str, &str>, answers: &mut HashMap<&str, String>) -> Option<()> {
    let number = |column: &str| row[column].parse::<usize>().unwrap();
    let mut note = |column, answer: &dyn ToString| drop(answers.insert(column, answer.to_string()));
    let mut param = lcoc(number("type") as i32, 0, number("rankSize") as i32, row["rankSize"]);
    param.keep_intermediate = number("keepIntermediate") == 1;
    param.trans_weight = number("transWeight") == 1;
    param.has_residual = number("hasResidual") == 1;
    param.has_two_dim = true;
    (param.ag_dim, param.rs_dim) = (number("agDim") as u16, number("rsDim") as u16);
    param.inner_dim_is_ag = number("innerDimIsAg") == 1;
    let dtype = match row["dtype"] {
        "bf16" => DataType::BF16,
        "float16" => DataType::FLOAT16,
        _ => DataType::FLOAT,
    };
    let [m, k, n] = ["m", "k", "n"].map(number);
    let mut inputs =
        vec![shaped(dtype, &[m, k]), shaped(dtype, &if param.trans_weight { [n, k] } else { [k, n] })];
    inputs.extend(param.has_residual.then(|| shaped(dtype, &[1, n])));

    let created = raw.create(&param);
    note("create", &created.err().unwrap_or(0));
    let operation = created.ok()?;
    let shapes = raw.infer(operation, &inputs, 1 + usize::from(param.keep_intermediate));
    note("infer_shape", &shapes.as_ref().err().unwrap_or(&0));
    let shapes = shapes.ok()?;
    note("output", &format!("{}x{}", shapes[0][0], shapes[0][1]));
    let outputs: Vec<_> = shapes.iter().map(|dims| shaped(dtype, dims)).collect();
    let workspace = raw.setup(operation, &inputs, &outputs);
    note("setup", &workspace.err().unwrap_or(0));
    note("workspace", &workspace.ok()?);
    note("execute", &raw.execute(operation, ptr::without_provenance_mut(512), workspace.ok()?));
    Some(())
}

#[test]
fn every_recorded_row_is_reproduced() {
    host_only(&[], || {
        let device = Device::open(0);
        let raw = Raw::new(&device);
        let mut lines = include_str!("../statuses.tsv").lines().filter(|line| !line.starts_with('#'));
        let columns: Vec<_> = lines.next().unwrap().split('\t').collect();
        assert_eq!(lines.clone().count(), 95);
        for line in lines {
            let row: HashMap<_, _> = columns.iter().copied().zip(line.split('\t')).collect();
            let mut answers = HashMap::new();
            ask(&raw, &row, &mut answers);
            let given = ANSWERS.map(|column| answers.get(column).map_or("-", String::as_str));
            assert_eq!(given, ANSWERS.map(|column| row[column]), "{line}");
        }
    });
}
