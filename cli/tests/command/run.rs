use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use coc_conformance::HostTensor;
use coc_ops::__private::stored_dtype;
use coc_ops::DType;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::{Ended, coc};

fn cases() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/cases")
}

/// A case file, taken apart to be changed.
#[derive(Clone, Default)]
struct Draft {
    metadata: HashMap<String, String>,
    tensors: BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>,
}

impl Draft {
    fn parse(bytes: &[u8]) -> Self {
        let metadata = SafeTensors::read_metadata(bytes).unwrap().1.metadata().clone().unwrap_or_default();
        let tensors = SafeTensors::deserialize(bytes).unwrap().tensors().into_iter();
        let tensors =
            tensors.map(|(name, it)| (name, (it.dtype(), it.shape().to_vec(), it.data().to_vec()))).collect();
        Self { metadata, tensors }
    }

    fn of(case: &str) -> Self {
        Self::parse(&fs::read(cases().join(format!("{case}.safetensors"))).unwrap())
    }

    fn set(mut self, key: &str, value: &str) -> Self {
        self.metadata.insert(key.into(), value.into());
        self
    }

    /// Removes the metadata and tensors whose names contain `part`.
    fn without(mut self, part: &str) -> Self {
        self.metadata.retain(|name, _| !name.contains(part));
        self.tensors.retain(|name, _| !name.contains(part));
        self
    }

    fn zeros(mut self, name: &str, dtype: Dtype, shape: &[usize]) -> Self {
        let bytes = shape.iter().product::<usize>() * dtype.bitsize() / 8;
        self.tensors.insert(name.into(), (dtype, shape.to_vec(), vec![0; bytes]));
        self
    }

    /// Sets the matrix `name` to `rows`, in `dtype`.
    fn with<const COLS: usize>(mut self, name: &str, dtype: DType, rows: &[[f32; COLS]]) -> Self {
        let bytes = HostTensor::from_rows(dtype, rows).to_bytes();
        self.tensors.insert(name.into(), (stored_dtype(dtype), vec![rows.len(), COLS], bytes));
        self
    }

    fn bytes(&self) -> Vec<u8> {
        let tensors =
            self.tensors.iter().map(|(name, it)| (name, TensorView::new(it.0, it.1.clone(), &it.2).unwrap()));
        safetensors::serialize(tensors, Some(self.metadata.clone())).unwrap()
    }
}

/// Runs a file with `--output`, and returns the output file if there is one. Nothing else may be left.
fn run(bytes: &[u8], flags: &str) -> (Ended, Option<Draft>) {
    let folder = tempfile::tempdir().unwrap();
    let (case, output) = (folder.path().join("my case.safetensors"), folder.path().join("out"));
    fs::write(&case, bytes).unwrap();
    let paths =
        ["run", case.to_str().unwrap(), "--output", output.to_str().unwrap(), "--backend", "cpu", "--json"];
    let ended = coc(paths.into_iter().chain(flags.split_whitespace()));
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1 + usize::from(output.exists()));
    (ended, fs::read(output).ok().map(|bytes| Draft::parse(&bytes)))
}

#[test]
fn every_reference_case_passes() {
    let files: Vec<_> = fs::read_dir(cases()).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert_eq!(files.len(), 32);
    for file in files {
        let case = Draft::parse(&fs::read(&file).unwrap());
        let row =
            &coc(["run", file.to_str().unwrap(), "--backend", "cpu", "--json"]).expect(0, &[]).objects()[0];
        assert_eq!(
            (&row["wrong"], &row["compared"], &row["op"]),
            (&0.into(), &true.into(), &case.metadata["op"].clone().into())
        );
        assert_eq!(row["flops"].to_string(), format!("[{}]", case.metadata["expected_flops"]));
    }
}

#[test]
fn the_output_file_holds_every_ranks_results() {
    let case = Draft::of("all-gather-v2-uneven");
    let (ended, output) = run(&case.clone().without("expected").bytes(), "");
    assert_eq!(ended.expect(0, &[]).objects()[0]["compared"], false);
    let output = output.unwrap().tensors;
    assert_eq!(output.len(), 6);
    for (rank, (result, expected)) in (0..3)
        .flat_map(|rank| [("output", "expected"), ("gathered", "expected_gathered")].map(|it| (rank, it)))
    {
        let (result, expected) =
            (&output[&format!("rank{rank}.{result}")], &case.tensors[&format!("rank{rank}.{expected}")]);
        let narrowed =
            expected.2.as_chunks().0.iter().map(|&bytes| coc_ops::f16::from_f32(f32::from_le_bytes(bytes)));
        let actual = result.2.as_chunks().0.iter().map(|&bytes| coc_ops::f16::from_le_bytes(bytes));
        assert_eq!((result.0, &result.1), (Dtype::F16, &expected.1));
        assert!(actual.eq(narrowed));
    }
}

#[test]
fn a_wrong_element_or_flop_count_is_a_failure() {
    let mut case = Draft::of("all-reduce-random");
    case.tensors.get_mut("rank2.expected").unwrap().2[4..8].copy_from_slice(&1000.0_f32.to_le_bytes());
    assert_eq!(run(&case.bytes(), "").0.expect(1, &["rank 2", "[0, 1]"]).objects()[0]["wrong"], 1);
    run(&Draft::of("pure").set("expected_flops", "1260,1261").bytes(), "").0.expect(1, &["expected_flops"]);
    run(&Draft::of("all-reduce-random").without("exact").bytes(), "--exact").0.expect(1, &["wrong"]);
}

#[test]
fn metadata_may_be_spelled_as_python_does_inferred_or_supplied() {
    let python =
        Draft::of("2d-3x2").set("inner_dim_is_ag", "True").set("exact", "TRUE").set("weight_layout", "NK");
    let python = python.set("format", "pt").set("expected_flops", "[240, 240, 240, 240, 240, 240]");
    run(&python.bytes(), "").0.expect(0, &[]);
    for case in ["all-reduce", "all-reduce-unequal-k"] {
        run(&Draft::of(case).without("weight_layout").bytes(), "").0.expect(0, &[]);
    }
    let bare = Draft { metadata: HashMap::new(), ..Draft::of("2d-4x2-inner-scatter") };
    run(&bare.bytes(), "--op all_gather_matmul_reduce_scatter --ag-dim 4 --rs-dim 2 --inner-dim-is-ag false")
        .0
        .expect(0, &[]);
    run(&Draft::of("all-gather-square-nk").without("weight_layout").bytes(), "--weight-layout nk")
        .0
        .expect(0, &[]);
    run(&Draft::of("pure").zeros("rank0.expectd", Dtype::F32, &[1]).bytes(), "")
        .0
        .expect(0, &["ignoring", "rank0.expectd"]);
}

#[test]
fn a_residual_is_compared_and_written_and_flags_supply_the_norm_and_counts() {
    let (bf16, f32) = (DType::BF16, DType::F32);
    // Both rows are rank 1's. The sums are [2, 4] and [4, 8].
    let mut case = Draft::default().set("op", "matmul_reduce_scatter").set("weight_layout", "nk");
    for rank in 0..2 {
        case = case
            .with(&format!("rank{rank}.input"), bf16, &[[1.0], [2.0]])
            .with(&format!("rank{rank}.weight"), bf16, &[[1.0], [2.0]])
            .with(&format!("rank{rank}.norm_weight"), f32, &[[0.0, 0.5]]);
    }
    let case = case
        .with::<2>("rank0.residual", bf16, &[])
        .with("rank1.residual", bf16, &[[1.0, -1.0], [-7.0, -5.0]])
        .with("rank1.expected_residual", bf16, &[[3.0, 3.0], [-3.0, 3.0]])
        .with("rank1.expected", f32, &[[0.75, 1.125], [-0.75, 1.125]]);
    let flags = "--counts 0,2 --norm-eps 7 --norm-offset 1 --output-dtype f32 --exact";
    let (ended, output) = run(&case.bytes(), flags);
    assert_eq!(ended.expect(0, &[]).objects()[0]["compared"], true);
    let output = output.unwrap().tensors;
    assert_eq!(
        Vec::from_iter(output.keys()),
        ["rank0.output", "rank0.residual", "rank1.output", "rank1.residual"]
    );
    assert_eq!(output["rank1.residual"], case.tensors["rank1.expected_residual"]);
    assert_eq!(output["rank1.output"], case.tensors["rank1.expected"]);

    let wrong = case.clone().with("rank1.expected_residual", bf16, &[[3.0, 3.0], [-3.0, 4.0]]);
    let (ended, _) = run(&wrong.bytes(), &flags.replace("--exact", ""));
    assert_eq!(ended.expect(1, &["rank 1", "residual's", "[1, 1] is 3, not 4"]).objects()[0]["wrong"], 1);
    run(&case.bytes(), "--counts 0,2").0.expect(2, &["pass --norm-eps"]);
    run(&case.bytes(), "--norm-eps 7").0.expect(2, &["rank0.residual has shape [0, 2]"]);
    run(&case.set("norm_offset", "0.0").bytes(), flags).0.expect(2, &["--norm-offset says"]);
}

#[test]
fn flags_supply_a_quantised_format_and_either_code_of_a_tie_is_right() {
    // The first group has a scale of 2, so 5 becomes 4 or 6, and 4.5 becomes 4. The second is exact.
    let case = |x: f32, expected: f32| {
        Draft::default()
            .set("op", "pure_matmul")
            .with("rank0.input", DType::F32, &[[254.0, x, 127.0]])
            .with("rank0.weight", DType::I8, &[[1.0, 4.0, -8.0]])
            .with("rank0.weight_scale", DType::BF16, &[[1.0, 0.5]])
            .with("rank0.weight_zero_point", DType::I8, &[[1.0, -6.0]])
            .with("rank0.expected", DType::F32, &[[expected - 127.0]])
            .bytes()
    };
    let flags = "--block 1,2 --bits 4 --input-quant INT8";
    for (x, expected, status) in
        [(5.0, 12.0, 0), (5.0, 18.0, 0), (5.0, 6.0, 1), (5.0, 19.0, 1), (4.5, 12.0, 0), (4.5, 13.5, 1)]
    {
        for exact in ["", "--exact"] {
            run(&case(x, expected), &format!("{flags} {exact}")).0.expect(status, &[]);
        }
    }
    run(&case(4.5, 13.5), "--block 1,2").0.expect(0, &[]);
    run(&case(4.5, 13.5), "--bits 4").0.expect(2, &["rank0.weight", "without a block"]);
    let shifted = Draft::parse(&case(4.5, 12.0)).with("rank0.input_scale", DType::F32, &[[2.0]]);
    let mut shifted = shifted.set("input_quant", "int8");
    shifted
        .tensors
        .insert("rank0.input_zero_point".into(), (Dtype::I32, vec![], 128_i32.to_le_bytes().into()));
    run(&shifted.bytes(), flags).0.expect(2, &["rank0.input_zero_point is 128"]);
}

#[test]
fn a_flag_supplies_the_gate() {
    let case = Draft::default().set("op", "pure_matmul").set("activation", "relu");
    let case = case
        .with("rank0.input", DType::F32, &[[1.0]])
        .with("rank0.weight", DType::F16, &[[2.0], [-1.0], [3.0], [4.0]])
        .with("rank0.expected", DType::F32, &[[6.0, 0.0]]);
    assert_eq!(run(&case.bytes(), "--gated").0.expect(0, &[]).objects()[0]["flops"][0], 8);
    run(&case.bytes(), "").0.expect(2, &["the result is [1, 4]"]);
}

#[test]
fn leading_dimensions_are_rows() {
    let mut case = Draft::of("all-reduce");
    for (name, (_, shape, _)) in &mut case.tensors {
        if name.ends_with("input") || name.ends_with("expected") {
            *shape = vec![2, 3, shape[1]];
        }
    }
    let (ended, output) = run(&case.bytes(), "");
    ended.expect(0, &[]);
    assert_eq!(output.unwrap().tensors["rank3.output"].1, [2, 3, 13]);
}

#[test]
fn a_wrong_dtype_is_refused_with_those_that_would_do() {
    for (tensor, known) in [
        ("rank0.input", "must be F16, BF16 or F32"),
        ("rank0.expected", "must be F64, F32, F16, BF16, F8_E5M2 or F8_E4M3"),
    ] {
        run(&Draft::of("pure").zeros(tensor, Dtype::I32, &[1]).bytes(), "").0.expect(2, &[tensor, known]);
    }
}

#[test]
fn a_bad_case_file_is_refused_with_its_name_and_the_cause() {
    let (good, bf16) = (Draft::of("all-reduce"), Dtype::BF16);
    let whole = good.bytes();
    let with = |change: &dyn Fn(Draft) -> Draft| change(good.clone()).bytes();
    let huge = Draft::of("pure-relu").without("rank").without("expected").set("weight_layout", "kn");
    let huge = huge.zeros("rank0.input", bf16, &[1 << 24, 0]).zeros("rank0.weight", bf16, &[0, 1 << 24]);
    let files = [
        (Vec::new(), "", "empty"),
        (whole[..5].to_vec(), "", "cut short"),
        (whole[..100].to_vec(), "", "cut short"),
        (whole[..whole.len() - 1].to_vec(), "", "cut short"),
        (b"PK\x03\x04 a zip file, such as torch.save writes".to_vec(), "", "not a valid safetensors"),
        (with(&|case| case.without("rank")), "", "rank0.input is missing"),
        (with(&|case| case.without("rank1")), "", "nothing for rank 1"),
        (with(&|case| case.without("rank3")), "", "expected_flops has 4 values"),
        (with(&|case| case.without("rank2.weight")), "", "rank2.weight is missing"),
        (with(&|case| case.without("rank2.bias")), "", "no rank2.bias"),
        (with(&|case| case.zeros("rank99999.input", bf16, &[1])), "", "at most 1024 ranks"),
        (with(&|case| case.zeros("rank1.input", bf16, &[6, 18])), "", "rank1.input has shape [6, 18]"),
        (with(&|case| case.zeros("rank1.input", bf16, &[5, 19])), "", "disagree on M"),
        (with(&|case| case.zeros("rank1.input", bf16, &[])), "", "rank1.input has shape []"),
        (with(&|case| case.without("bias").zeros("rank1.weight", bf16, &[12, 19])), "", "disagree on N"),
        (with(&|case| case.zeros("rank1.weight", bf16, &[1, 13, 19])), "", "two dimensions"),
        (with(&|case| case.zeros("rank0.bias", bf16, &[12])), "", "must be [13]"),
        (with(&|case| case.zeros("rank0.expected", Dtype::F32, &[13, 6])), "", "the result is [6, 13]"),
        (with(&|case| case.zeros("rank0.expected", Dtype::I32, &[6, 13])), "", "dtype I32"),
        (with(&|case| case.zeros("rank1.weight", Dtype::F16, &[13, 19])), "", "dtype f16"),
        (with(&|case| case.zeros("rank1.input", Dtype::F64, &[6, 19])), "", "dtype F64"),
        (with(&|case| case.set("op", "matmul_all_to_all")), "", "unknown op \"matmul_all_to_all\""),
        (with(&|case| case.set("op", "barrier")), "", "unknown op"),
        (with(&|case| case.without("op")), "", "pass --op"),
        (with(&|case| case.set("activation", "swish")), "", "unknown activation"),
        (with(&|case| case.set("exact", "maybe")), "", "neither true nor false"),
        (whole.clone(), "--weight-layout kn", "--weight-layout says"),
        (whole.clone(), "--world-size 2", "--world-size gives 2 ranks"),
        (Draft::of("all-gather-square-kn").without("weight_layout").bytes(), "", "square"),
        (
            Draft::of("all-gather").zeros("rank3.input", Dtype::F16, &[3, 17]).bytes(),
            "",
            "disagree on their rows",
        ),
        (Draft::of("2d-3x2").set("rs_dim", "3").bytes(), "", "3 x 3"),
        (Draft::of("2d-3x2").without("ag_dim").bytes(), "", "pass --ag-dim"),
        (huge.bytes(), "", "too large for memory"),
    ];
    for (bytes, flags, cause) in files {
        let (ended, output) = run(&bytes, flags);
        assert_eq!(ended.expect(2, &["my case.safetensors", cause]).stdout, "");
        assert!(output.is_none());
    }
}

#[test]
fn paths_that_cannot_work_are_refused_before_anything_runs() {
    let folder = tempfile::tempdir().unwrap();
    let (case, nowhere) = (folder.path().join("case"), folder.path().join("no/such/folder"));
    fs::write(&case, Draft::of("pure").bytes()).unwrap();
    let [folder, case, nowhere] = [folder.path(), &case, &nowhere].map(|path| path.to_str().unwrap());
    coc(["run", nowhere]).expect(2, &[nowhere, "cannot be read"]);
    coc(["run", folder]).expect(2, &["not a regular file"]);
    coc(["run", case, "--output", nowhere]).expect(2, &[nowhere, "cannot be written"]);
    coc(["run", case, "--output", folder]).expect(2, &["not a regular file"]);
    coc(["run", case, "--output", &format!("{folder}/absent/")]).expect(2, &["names no file"]);
    coc(["run", "--exact", case]).expect(0, &[]);
    coc(["run", case, "--output", case]).expect(2, &["overwrite"]);
}

/// A case of one rank, whose input is `[4, 64]` and whose weight is `[6, 64]` and all ones.
fn product_of_ones(input: impl Fn(usize) -> f32, bias: [f32; 6], expected: impl Fn(usize) -> f32) -> Vec<u8> {
    let tensor = |name: &str, shape: [usize; 2], element: &dyn Fn(usize) -> f32| {
        let bytes = (0..shape[0] * shape[1]).flat_map(|index| element(index).to_le_bytes()).collect();
        (format!("rank0.{name}"), (Dtype::F32, shape.to_vec(), bytes))
    };
    let tensors = [
        tensor("input", [4, 64], &input),
        tensor("weight", [6, 64], &|_| 1.0),
        tensor("bias", [1, 6], &|col| bias[col]),
        tensor("expected", [4, 6], &expected),
    ];
    let draft = Draft { metadata: HashMap::new(), tensors: tensors.into() };
    draft.set("op", "pure_matmul").set("weight_layout", "nk").bytes()
}

#[test]
fn a_masking_bias_hides_no_error_in_the_other_columns() {
    for mask in [-1e9, f32::MIN] {
        let bias = [0.0, 0.0, 0.0, 0.0, 0.0, mask];
        let case = |error: f32| product_of_ones(|_| 1.0, bias, |index| 64.0 + error + bias[index % 6]);
        run(&case(0.0), "").0.expect(0, &[]);
        assert_eq!(run(&case(1.0), "").0.expect(1, &[]).objects()[0]["wrong"], 20);
    }
}

/// Only the first row is not 0, and the sums' rms is 32. With every second input negated they cancel, and
/// the operands' figure of 4 counts.
#[test]
fn the_tolerance_has_the_scale_of_the_sums_themselves() {
    for (sign, error, wrong) in [(1.0, 31.0, 0), (1.0, 33.0, 1), (-1.0, 3.0, 0), (-1.0, 5.0, 1)] {
        let input = |index: usize| f32::from(index < 64) * [1.0, sign][index % 2];
        let expected = |index: usize| match index {
            ..6 => 32.0 * (1.0 + sign),
            23 => 2e-5 * error,
            _ => 0.0,
        };
        let (ended, _) = run(&product_of_ones(input, [0.0; 6], expected), "");
        assert_eq!(ended.expect(wrong, &[]).objects()[0]["wrong"], wrong);
    }
}
