//! Case files with gates, residuals, norms, f32 operands, counts and quantised weights.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use coc_conformance::case::Case;
use coc_conformance::{HostTensor, PACKED, run_case};
use coc_core::{NormOptions, Request, Role};
use coc_ops::mock::MockDomains;
use coc_ops::{Activation, DType, Result};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

/// PyTorch computed the expected values of all in float64. A gather with counts and a silu gate:
const GATED: &str = "gated";
/// A scatter with counts, a residual and a norm with an offset:
const NORMED: &str = "normed";
/// An all-reduce of uneven kn shards in fp8 blocks of 2x4, with dynamic fp8 inputs:
const FP8: &str = "fp8-blocks";
/// A gather with int4 groups of 4 and zero points, whose ranks have their own static int8 scale and zero point:
const INT4: &str = "int4-groups";

type Zeros<'a> = (Dtype, &'a [usize]);

/// Reads a file whose `metadata` was changed, and some of whose tensors were removed or replaced by zeros.
fn changed(name: &str, metadata: &[(&str, &str)], tensors: &[(&str, Option<Zeros>)]) -> Result<Case> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("conformance/cases/{name}.safetensors"));
    let (bytes, zeros) = (fs::read(path).unwrap(), [0; 1024]);
    let mut stored: HashMap<_, _> = SafeTensors::read_metadata(&bytes).unwrap().1.metadata().clone().unwrap();
    stored.extend(metadata.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())));
    let mut all = SafeTensors::deserialize(&bytes).unwrap().tensors();
    for &(name, replacement) in tensors {
        all.retain(|(own, _)| !own.ends_with(name));
        all.extend(replacement.map(|(dtype, shape)| {
            let len = shape.iter().product::<usize>() * dtype.bitsize() / 8;
            (name.to_owned(), TensorView::new(dtype, shape.to_vec(), &zeros[..len]).unwrap())
        }));
    }
    Ok(Case::parse(&safetensors::serialize(all, Some(stored)).unwrap(), &[])?.0)
}

fn read(name: &str) -> Case {
    changed(name, &[], &[]).unwrap()
}

/// The results that are wrong on some rank, as `coc run` judges them in fast mode.
fn wrong_results(case: &Case) -> Vec<Role> {
    let compare = |ctx| case.compare(&ctx, &run_case(&ctx, case, PACKED).unwrap()).unwrap();
    let faults = MockDomains::new(case.ranks.len()).run(compare).unwrap().concat();
    Role::all().filter(|role| faults.iter().any(|(wrong, ..)| wrong == role)).collect()
}

/// Replaces each element of `role` by what `element` makes of its tensor and its index.
fn mapped(mut case: Case, role: Role, element: impl Fn(&HostTensor, usize) -> f64) -> Case {
    for tensor in case.ranks.iter_mut().filter_map(|rank| rank.operands[role].as_mut()) {
        let extents = tensor.extents();
        *tensor = HostTensor::from_fn(tensor.dtype(), extents, |row, col| {
            element(tensor, row * extents.1 + col) as f32
        });
    }
    case
}

/// The same call on data of another size, with the reference's results as its expected values.
fn scaled(name: &str, factor: f64) -> Case {
    let scale = |case, role| mapped(case, role, |tensor, index| factor * tensor.at(index));
    let mut case = [Role::Input, Role::Bias, Role::Residual].into_iter().fold(read(name), scale);
    for rank in 0..case.ranks.len() {
        case.ranks[rank].expected = case.reference(rank).results;
    }
    case
}

#[test]
fn the_library_and_the_reference_agree_with_pytorch() {
    for case in [GATED, NORMED, FP8, INT4].map(read) {
        assert_eq!(wrong_results(&case), []);
        for (rank, own) in case.ranks.iter().enumerate() {
            let reference = case.reference(rank);
            for (role, expected) in own.expected.present() {
                let mut pairs = reference.values(role).iter().zip(&expected.values);
                assert_eq!(reference.values(role).len(), expected.values.len());
                assert!(pairs.all(|(ours, theirs)| (ours - theirs).abs() <= 1e-6 * theirs.abs()), "{role}");
            }
        }
    }
}

/// One scale for all elements would accept anything where sums are large and normed, or small and gated.
#[test]
fn a_lost_keyword_is_wrong_at_any_size_of_the_data() {
    let (output, both) = (&[Role::Output][..], &[Role::Residual, Role::Output][..]);
    for factor in [1.0 / 1024.0, 1.0, 1024.0] {
        let (gated, normed) = (scaled(GATED, factor), scaled(NORMED, factor));
        let eps = normed.norm.unwrap().eps();
        let with_norm = |eps, offset| Case { norm: Some(NormOptions::new(eps, offset)), ..normed.clone() };
        let zeroed = |case: &Case, role| mapped(case.clone(), role, |_, _| 0.0);
        // The weight is nk, so its halves are the gate and the up rows.
        let swap = |case, role| mapped(case, role, |it, index| it.at((index + it.count() / 2) % it.count()));
        let mut calls = vec![
            ("the right gate", gated.clone(), &[][..]),
            ("the right norm", normed.clone(), &[]),
            ("no activation", Case { activation: Activation::None, ..gated.clone() }, output),
            ("no bias", zeroed(&gated, Role::Bias), output),
            ("no residual", zeroed(&normed, Role::Residual), both),
            ("no offset", with_norm(eps, 0.0), output),
            ("no norm weight", zeroed(&normed, Role::NormWeight), output),
        ];
        // Near 0, silu is linear, which hides a swap, and eps outweighs the squares.
        calls.push(match factor < 1.0 {
            true => ("no eps", with_norm(0.0, 1.0), output),
            false => ("swapped halves", swap(swap(gated, Role::Weight), Role::Bias), output),
        });
        for (what, case, wrong) in calls {
            assert_eq!(wrong_results(&case), wrong, "{what}, times {factor}");
        }
    }
}

#[test]
fn the_tolerance_is_that_of_the_narrowest_float_that_the_call_rounds_to() {
    let widened = |mut case: Case, role| {
        for tensor in case.ranks.iter_mut().filter_map(|rank| rank.operands[role].as_mut()) {
            let extents = tensor.extents();
            *tensor =
                HostTensor::from_fn(DType::F32, extents, |row, col| tensor.at(row * extents.1 + col) as f32);
        }
        case
    };
    let wide_output = Case { output_dtype: Some(DType::F32), ..read(NORMED) };
    let wide_results = widened(wide_output.clone(), Role::Residual);
    for (mut case, wrong) in [
        (widened(read(NORMED), Role::Residual), &[][..]),
        (wide_output, &[]),
        (widened(wide_results.clone(), Role::Input), &[]),
        (wide_results, &[Role::Residual, Role::Output]),
    ] {
        for rank in 0..case.ranks.len() {
            let mut expected = case.reference(rank).results;
            expected.present_mut().flat_map(|(_, it)| &mut it.values).for_each(|value| *value *= 1.001);
            case.ranks[rank].expected = expected;
        }
        assert_eq!(wrong_results(&case), wrong);
    }
}

#[test]
fn metadata_is_read_as_python_prints_it() {
    let spellings: [(_, _, &[_]); 13] = [
        (GATED, "gated", &["True", "true", " 1"]),
        (GATED, "output_dtype", &["torch.float32", "float32", "F32", "fp32"]),
        (GATED, "norm_eps", &["None", "null", ""]),
        (GATED, "norm_offset", &["None", "0.0", "0"]),
        (NORMED, "gated", &["False", "None"]),
        (NORMED, "output_dtype", &["torch.bfloat16", "bf16"]),
        (NORMED, "norm_eps", &["1e-05", "0.00001", "1E-5 ", "9.999999747378752e-06"]),
        (NORMED, "norm_offset", &["1", "1.0", "+1."]),
        (NORMED, "counts", &["3,0,2", "[3, 0, 2]", "(3, 0, 2)", " 3 , 0 , 2 ", "[3 0 2]", "(3, 0, 2,)"]),
        (INT4, "block", &["1,4", "(1, 4)", "[1, 4]", " 1 , 4 ", "[1 4]", "torch.Size([1, 4])"]),
        (INT4, "input_quant", &["INT8", " Int8 "]),
        (FP8, "bits", &["None", "null", ""]),
        (NORMED, "input_quant", &["None", "none"]),
    ];
    for (name, key, texts) in spellings {
        for text in texts {
            assert!(changed(name, &[(key, text)], &[]).unwrap() == read(name), "{key}: {text}");
        }
    }
}

#[test]
fn a_bad_keyword_is_refused_with_its_values() {
    let text = |name, key, value| changed(name, &[(key, value)], &[]);
    let zeros = |name, tensor, dtype, shape| changed(name, &[], &[(tensor, Some((dtype, shape)))]);
    let without = |tensor| changed(NORMED, &[], &[(tensor, None)]);
    for (result, cause) in [
        (text(GATED, "gated", "yes"), "metadata gated: \"yes\" is neither"),
        (text(GATED, "gated", "False"), "but the result is [5, 6]"),
        (text(NORMED, "gated", "True"), "matmul_reduce_scatter takes no gate"),
        (zeros(GATED, "rank1.weight", Dtype::F16, &[5, 4]), "its 5 outputs are an odd number"),
        (text(NORMED, "norm_eps", "None"), "it has a norm weight: its metadata has no norm_eps"),
        (text(NORMED, "norm_eps", "1,0e-5"), "metadata norm_eps: \"1,0e-5\" is not a number"),
        (text(NORMED, "norm_eps", "-1e-05"), "not negative, but is -1e-5"),
        (text(NORMED, "norm_offset", "nan"), "norm_offset must be finite"),
        (text(GATED, "norm_offset", "1"), "norm_offset, but the tensor rank0.norm_weight is missing"),
        (without(".norm_weight"), "norm_eps, but the tensor rank0.norm_weight is missing"),
        (without("rank0.norm_weight"), "but no rank0.norm_weight"),
        (without(".residual"), "there is a rank0.expected_residual, but"),
        (text(NORMED, "counts", "3;0;2"), "metadata counts: \"3;0;2\" is not a list"),
        (text(NORMED, "counts", "3,,2"), "is not a list"),
        (text(NORMED, "counts", "6,-1,0"), "is not a list"),
        (text(NORMED, "counts", "3,2"), "counts has 2 values, [3, 2], but it has 3 ranks"),
        (text(NORMED, "counts", "3,1,2"), "has 5 rows, but the counts [3, 1, 2] add up to 6"),
        (text(NORMED, "counts", "18446744073709551615,6,0"), "add up to 18446744073709551621"),
        (text(GATED, "counts", "4,1"), "rank0.input has 1 rows, but the counts [4, 1] give it 4"),
        (text(GATED, "counts", "None"), "need the metadata counts"),
        (text(NORMED, "op", "matmul_all_reduce"), "it has counts, but matmul_all_reduce takes none"),
        (text(NORMED, "output_dtype", "torch.float64"), "\"torch.float64\" is not f16, bf16 or f32"),
        (text(NORMED, "output_dtype", "half"), "output_dtype is f16, but beside a weight of bf16"),
        (zeros(NORMED, "rank2.residual", Dtype::BF16, &[5, 6]), "has shape [5, 6], but must be [2, 6]"),
        (zeros(NORMED, "rank2.residual", Dtype::F32, &[2, 6]), "but rank0.residual has bf16"),
        (zeros(NORMED, "rank1.norm_weight", Dtype::F32, &[5]), "must be [6] or [1, 6]"),
    ] {
        let error = result.map(drop).expect_err(cause).to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_bad_quantised_weight_is_refused_with_its_cause() {
    let text = |name, key, value| changed(name, &[(key, value)], &[]);
    let zeros = |name, tensor, dtype, shape| changed(name, &[], &[(tensor, Some((dtype, shape)))]);
    let without = |name, tensor| changed(name, &[], &[(tensor, None)]);
    let valid = |case: Case| case.validate().map(|()| case);
    let with_code =
        |name, code| valid(mapped(read(name), Role::Weight, |_, index| if index == 7 { code } else { 0.0 }));
    let with_scales = |rank: usize, extents, scale| {
        let mut case = read(INT4);
        case.quant.block = None;
        for own in &mut case.ranks {
            own.quant.weight_zero_point = None;
            own.quant.weight_scale = Some(HostTensor::from_rows(DType::F32, &[[1.0]]));
        }
        case.ranks[rank].quant.weight_scale = Some(HostTensor::from_fn(DType::F32, extents, |_, _| scale));
        valid(case)
    };
    let both = |part: &str, zeros| {
        let names = [0, 1].map(|rank| format!("rank{rank}.{part}"));
        changed(FP8, &[], &[(&names[0], Some(zeros)), (&names[1], Some(zeros))])
    };
    for (result, cause) in [
        (text(INT4, "block", "4"), "metadata block: \"4\" is not two whole numbers"),
        (text(INT4, "block", "(1, -1)"), "is not two whole numbers"),
        (text(INT4, "block", "1,0"), "the block is [1, 0], but its extents must be from 1"),
        (text(INT4, "block", "4,1"), "rank0.weight: the scale is [4, 2], but must be [1, 6]"),
        (text(INT4, "block", "None"), "without a block it must be a scalar, [4] or [4, 1]"),
        (text(INT4, "bits", "3"), "metadata bits: \"3\" is neither 4 nor 8"),
        (text(FP8, "bits", "4"), "fp8 codes have 8 bits"),
        (text(INT4, "input_quant", "int4"), "expected one of int8, fp8"),
        (text(INT4, "input_quant", "None"), "an input_scale needs input_quant"),
        (text(INT4, "input_quant", "fp8"), "an fp8 input has no zero point"),
        (text(INT4, "output_dtype", "f16"), "beside an input of bf16 it must be bf16 or f32"),
        (text(NORMED, "input_quant", "int8"), "the weight is bf16, so it takes no input_quant"),
        (text(NORMED, "bits", "4"), "so it takes no bits"),
        (without(FP8, ".weight_scale"), "dtype f8_e4m3, but the tensor rank0.weight_scale is missing"),
        (without(INT4, "rank1.weight_zero_point"), "rank0.weight_zero_point, but no rank1.weight_zero_point"),
        (without(INT4, ".input_scale"), "an input_zero_point needs an input_scale"),
        (zeros(NORMED, "rank1.weight_scale", Dtype::F32, &[]), "but no rank0.weight_scale"),
        (
            zeros(INT4, "rank1.weight", Dtype::U8, &[4, 6]),
            "dtype U8, but must be F16, BF16, F32, I8 or F8_E4M3",
        ),
        (zeros(INT4, "rank1.weight", Dtype::BF16, &[4, 6]), "has dtype bf16, but rank0.weight has i8"),
        (zeros(INT4, "rank1.input", Dtype::I8, &[1, 6]), "rank1.input has dtype I8"),
        (zeros(INT4, "rank1.input", Dtype::F32, &[1, 6]), "has dtype f32, but rank0.input has bf16"),
        (zeros(INT4, "rank1.weight_scale", Dtype::I32, &[4, 2]), "rank1.weight_scale has dtype I32"),
        (zeros(INT4, "rank1.weight_zero_point", Dtype::U8, &[4, 2]), "dtype U8, but must be I8"),
        (
            zeros(INT4, "rank1.weight_zero_point", Dtype::I8, &[2, 4]),
            "rank1.weight: the zero point is [2, 4]",
        ),
        (zeros(INT4, "rank1.input_scale", Dtype::F64, &[1]), "must be finite and positive, but is 0"),
        (zeros(INT4, "rank1.input_scale", Dtype::F32, &[0]), "has shape [0], but must be one value"),
        (zeros(INT4, "rank1.input_zero_point", Dtype::F32, &[]), "dtype F32, but must be I8"),
        (both("weight_zero_point", (Dtype::I8, &[3, 3])), "an fp8 weight has no zero point"),
        (with_code(INT4, 8.0), "rank0.weight has 8 at [1, 1], but each value must be from -8 to 7"),
        (with_code(FP8, f64::NAN), "rank0.weight has NaN at [1, 2]"),
        (with_scales(1, (1, 1), f32::INFINITY), "rank1.weight_scale has inf at [0, 0]"),
        (with_scales(1, (4, 1), 1.0), "but rank1.weight is an int4 weight per channel"),
    ] {
        let error = result.map(drop).expect_err(cause).to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_float_case_may_have_notes_named_as_quantised_metadata_is() {
    assert!(changed(NORMED, &[("block", "layer 3"), ("bits", "16")], &[]).unwrap() == read(NORMED));
}

#[test]
fn a_quantised_case_is_written_as_it_was_read() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("case");
    for case in [FP8, INT4].map(read) {
        case.write(&path).unwrap();
        assert!(Case::read(&path, &[]).unwrap() == (case, Vec::new()));
    }
}

#[test]
fn a_quantised_call_has_the_tolerance_of_fast_mode_for_its_input() {
    for (factor, wrong) in [(1.004, &[][..]), (1.02, &[Role::Output])] {
        let mut case = Case { output_dtype: Some(DType::F32), ..read(FP8) };
        let expected = case.ranks[1].expected[Role::Output].as_mut().unwrap();
        expected.values.iter_mut().for_each(|value| *value *= factor);
        assert_eq!(wrong_results(&case), wrong);
    }
}

#[test]
fn a_saved_call_keeps_every_keyword() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("case");
    for case in [GATED, NORMED].map(read) {
        let save = |ctx: coc_ops::Context| {
            let (mut request, got) = (Request::new(case.op), run_case(&ctx, &case, PACKED)?.results);
            (request.options, request.counts) = (case.options(), case.counts.as_deref());
            request.stated[Role::Output] = case.output_dtype;
            let mut operands = Vec::new();
            for (role, tensor) in case.ranks[ctx.rank()].operands.present() {
                operands.push((role, tensor.upload(&ctx)?));
            }
            for (role, tensor) in &mut operands {
                request.write(*role, tensor);
            }
            let expected = Vec::from_iter(got.present().map(|(role, it)| (role, it.view().unwrap())));
            Case::save(&ctx, &path, &request, &expected)
        };
        MockDomains::new(case.ranks.len()).run(save).unwrap().into_iter().for_each(Result::unwrap);
        let (saved, _) = Case::read(&path, &[]).unwrap();
        let keywords = |case: &Case| (case.options(), case.counts.clone(), case.output_dtype);
        assert_eq!(keywords(&saved), keywords(&case));
        let results = |case: &Case| case.ranks[0].expected.present().count();
        assert_eq!(results(&saved), results(&case));
        assert_eq!(wrong_results(&Case { exact: true, ..saved }), []);
    }
}
