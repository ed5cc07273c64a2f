//! The quantised uses of LinearParallel for which ATB reports success and does the wrong thing.

use std::{env, ptr};

use atb_sys::acl::{MEMCPY_DEVICE_TO_HOST, MEMCPY_HOST_TO_DEVICE};
use atb_sys::{DataType, Format, LinearParallelParam, Operation, ParallelType, Param, QuantType, Tensor};
use half::bf16;

use crate::harness::{Device, expect_success, finish, free_domain, host_only, role, shaped, start};
use crate::raw::{Raw, lcoc};

/// On two ranks, an all-reduce with this K is not a small one.
const LONG: usize = 8224;

fn quantised(parallel_type: ParallelType, quant_type: QuantType, group: i32) -> LinearParallelParam {
    let mut param = LinearParallelParam::lcoc(parallel_type, 0, 2, "1");
    (param.quant_type, param.quant_group_size, param.out_data_type) = (quant_type, group, DataType::BF16);
    param
}

/// Sets up a product of `[m, k]` and `[n, k]` with scales of that shape.
fn set_up(
    device: &mut Device,
    param: &LinearParallelParam,
    (x, format): (DataType, Format),
    [m, k, n]: [usize; 3],
    scales: &[usize],
) -> Result<(), String> {
    let scales = shaped(if x == DataType::INT8 { DataType::FLOAT } else { x }, scales);
    let weight = shaped(DataType::INT8, &[n, k]).with_format(format);
    let inputs = [shaped(x, &[m, k]), weight, Tensor::ABSENT, scales, shaped(DataType::FLOAT, &[m])];
    let outcome =
        Operation::new(&device.context, &Param::LinearParallel(param.clone())).and_then(|mut operation| {
            let inputs = &inputs[..operation.input_count()];
            let outputs = [shaped(DataType::BF16, &[m, n])];
            // SAFETY: the device is current.
            unsafe { operation.setup(&mut device.context, inputs, &outputs) }.map(drop)
        });
    outcome.map_err(|error| error.to_string())
}

#[test]
fn the_safe_layer_refuses_each_trap_and_takes_its_neighbour() {
    host_only(&[], || {
        let mut device = Device::open(0);
        let all_reduce = |quant_type, group| quantised(ParallelType::LINEAR_ALL_REDUCE, quant_type, group);
        let [tokens, channels] = [QuantType::PER_TOKEN, QuantType::PER_CHANNEL].map(|it| all_reduce(it, 0));
        let [groups, odd_groups] = [32, 24].map(|group| all_reduce(QuantType::PER_GROUP, group));
        let mut biased = tokens.clone();
        biased.has_residual = true;
        let (codes, floats) = ((DataType::INT8, Format::ND), (DataType::BF16, Format::ND));
        let tiled = (DataType::INT8, Format::FRACTAL_NZ);
        for (param, types, extents, scales, refusal) in [
            (&tokens, codes, [4, LONG, 4], &[4][..], None),
            (&tokens, codes, [4, 8192, 4], &[4], Some("after the sum")),
            (&biased, codes, [4, LONG, 4], &[4], Some("add the bias separately")),
            (&tokens, floats, [4, LONG, 4], &[4], Some("weight unconverted")),
            (&groups, floats, [4, 96, 8], &[8, 3], None),
            (&groups, floats, [4, 96, 8], &[3, 8], Some("InferShape returned 8")),
            (&odd_groups, floats, [4, 96, 8], &[8, 4], Some("multiple of 16")),
            (&groups, codes, [4, 96, 8], &[8, 3], Some("takes no groups")),
            (&channels, tiled, [4, 96, 32], &[32], None),
            (&channels, tiled, [4, 96, 48], &[48], Some("misplaces the strips")),
            (&channels, tiled, [4, 96, 65_536], &[65_536], Some("misplaces the strips")),
            (&channels, tiled, [4, 80, 16], &[16], Some("whole tiles")),
            (&channels, codes, [4, 32_768, 65_536], &[65_536], None),
            (&channels, floats, [4, 32_768, 65_536], &[65_536], Some("overflows")),
            (&channels, codes, [5_000_000, 256, 4], &[4], Some("overflows")),
        ] {
            match (set_up(&mut device, param, types, extents, scales), refusal) {
                (Ok(()), None) => {}
                (Err(message), Some(why)) if message.contains(why) => {}
                (outcome, _) => panic!("{extents:?} gives {outcome:?}, not {refusal:?}"),
            }
        }
    });
}

#[test]
fn what_came_with_a_later_release_is_refused_on_an_older_one() {
    host_only(&[("COC_STAND_IN_ATB_8_1", "1".as_ref())], || {
        let mut device = Device::open(0);
        let mut outcome = |parallel_type, quant_type| {
            let param = quantised(parallel_type, quant_type, 0);
            set_up(&mut device, &param, (DataType::INT8, Format::ND), [4, LONG, 8], &[8])
        };
        outcome(ParallelType::LINEAR_ALL_REDUCE, QuantType::PER_CHANNEL).unwrap();
        for (parallel_type, quant_type) in [
            (ParallelType::LINEAR_ALL_REDUCE, QuantType::PER_TOKEN),
            (ParallelType::LINEAR_REDUCE_SCATTER, QuantType::PER_CHANNEL),
            (ParallelType::ALL_GATHER_LINEAR, QuantType::PER_CHANNEL),
        ] {
            assert!(outcome(parallel_type, quant_type).unwrap_err().contains("before 8.2.RC1"));
        }
    });
}

/// Makes a call that the real library accepts, as one of two ranks, and returns the first row of its output.
///
/// x is `[2, k]` and the weight `[2, k]`, with a 1 in each first column. A rank's token scales are its rank plus 1.
fn fall_into(trap: &str, rank: i32) -> [f32; 2] {
    let device = Device::open(rank);
    let (raw, domain) = (Raw::new(&device), env::var("DOMAIN").unwrap());
    let upload = |dtype, dims: &[usize], bytes: &[u8]| {
        let (memory, size) = (device.allocate(bytes.len()), bytes.len());
        // SAFETY: both hold `size` bytes.
        unsafe { device.acl.aclrtMemcpy(memory, size, bytes.as_ptr().cast(), size, MEMCPY_HOST_TO_DEVICE) }
            .unwrap();
        Tensor::new(memory, dtype, dims).unwrap()
    };
    let pair = |values: [f32; 2]| upload(DataType::FLOAT, &[2], values.map(f32::to_ne_bytes).as_flattened());
    let k = if trap == "small all-reduce" { 32 } else { LONG };
    let codes = upload(DataType::INT8, &[2, k], &Vec::from_iter((0..2 * k).map(|at| u8::from(at % k == 0))));
    let mut inputs = vec![codes, codes, Tensor::ABSENT, pair([1.0, 2.0]), pair([rank as f32 + 1.0; 2])];
    let memory = device.allocate(16);
    let mut outputs = vec![Tensor::new(memory, DataType::BF16, &[2, 2]).unwrap()];
    let mut param = lcoc(0, rank, 2, &domain);
    (param.quant_type, param.out_data_type) = (QuantType::PER_TOKEN.0, DataType::BF16.0);
    let zeros = |dims: &[usize]| upload(DataType::BF16, dims, &vec![0; 2 * dims.iter().product::<usize>()]);
    match trap {
        "INT64 scale" => {
            let scales = [1.0_f32, 2.0].map(|scale| u64::from(scale.to_bits()).to_ne_bytes());
            inputs[3] = upload(DataType::INT64, &[2], scales.as_flattened());
        }
        "bias" => {
            param.has_residual = true;
            inputs.insert(4, zeros(&[2]));
        }
        "float x" => (inputs[0], inputs[3]) = (zeros(&[2, k]), zeros(&[2])),
        "gathered output" => {
            (param.parallel_type, param.keep_intermediate, param.quant_type) =
                (2, true, QuantType::PER_CHANNEL.0);
            inputs.pop();
            outputs = vec![zeros(&[4, 2]), upload(DataType::INT8, &[4, k], &vec![0; 4 * k])];
        }
        _ => {}
    }
    let operation = raw.create(&param).unwrap();
    let bytes = raw.setup(operation, &inputs, &outputs).unwrap();
    assert_eq!(raw.execute(operation, device.allocate(bytes as usize), bytes), 0);
    let mut row = [bf16::NAN; 2];
    // SAFETY: the stream is live, and both sides of the copy hold a row.
    unsafe {
        device.acl.aclrtSynchronizeStreamWithTimeout(device.stream, 100_000).unwrap();
        device.acl.aclrtMemcpy(ptr::from_mut(&mut row).cast(), 4, memory, 4, MEMCPY_DEVICE_TO_HOST).unwrap();
    }
    row.map(f32::from)
}

#[test]
fn the_stand_in_goes_wrong_as_the_kernel_does_or_ends_the_process() {
    if let Some(rank) = role() {
        let (trap, rank) = (env::var("TRAP").unwrap(), rank.parse().unwrap());
        let expected = match trap.as_str() {
            "INT64 scale" => [3.0, 0.0],
            "small all-reduce" => [2.0, 4.0].map(|sum| sum * (rank + 1) as f32),
            _ => [3.0, 6.0],
        };
        return assert_eq!(fall_into(&trap, rank), expected, "{trap}");
    }
    for (trap, complaint) in [
        ("none", None),
        ("INT64 scale", None),
        ("small all-reduce", None),
        ("bias", Some("the bias by per-token scales")),
        ("float x", Some("no kernel for this quantisation")),
        ("gathered output", Some("ignores quantisation")),
    ] {
        let (domain, _claim) = free_domain();
        let variables = [("TRAP", trap.as_ref()), ("DOMAIN", domain.as_ref())];
        let ranks = vec![start(0, &variables), start(1, &variables)];
        let Some(complaint) = complaint else {
            expect_success(ranks);
            continue;
        };
        for stderr in finish(ranks).into_iter().map(|output| String::from_utf8(output.stderr).unwrap()) {
            assert!(stderr.contains("stand-in violation") && stderr.contains(complaint), "{trap}: {stderr}");
        }
    }
}
