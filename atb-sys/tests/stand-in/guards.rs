//! The uses for which ATB reports success and does the wrong thing.

use std::ffi::{CStr, c_char, c_int};
use std::{env, thread};

use atb_sys::{
    Api, Context, DataType, Error, LinearParallelParam, LinearParam, MoeInfo, Operation, ParallelType, Param,
    QuantType, Tensor, TwoDimTpInfo,
};

use crate::harness::{Device, finish, free_domain, host_only, role, shaped, start};
use crate::raw::{Raw, lcoc};

fn half(dims: &[usize]) -> Tensor {
    shaped(DataType::FLOAT16, dims)
}

fn param(parallel_type: ParallelType, change: impl FnOnce(&mut LinearParallelParam)) -> Param {
    let mut param = LinearParallelParam::lcoc(parallel_type, 0, 16, "1");
    change(&mut param);
    Param::LinearParallel(param)
}

#[test]
fn the_safe_layer_refuses_each_trap() {
    use ParallelType as Type;
    host_only(&[], || {
        let mut device = Device::open(0);
        let mut refuses = |param: Param, inputs: &[Tensor], outputs: &[Tensor], why: &str| {
            let outcome = Operation::new(&device.context, &param).and_then(|mut operation| {
                // SAFETY: the device is current.
                unsafe { operation.setup(&mut device.context, inputs, outputs) }.map(drop)
            });
            let message = outcome.expect_err(why).to_string();
            assert!(message.contains(why), "expected {why:?} in {message:?}");
        };
        let (x, weight, out) = (half(&[16, 8]), half(&[32, 8]), half(&[16, 32]));
        let int8 = |dims: &[usize]| shaped(DataType::INT8, dims);
        let biased = |parallel_type| param(parallel_type, |param| param.has_residual = true);
        let plain = |parallel_type| param(parallel_type, |_| ());
        let two_dim = Type::ALL_GATHER_LINEAR_REDUCE_SCATTER;

        refuses(biased(Type::LINEAR_ALL_REDUCE), &[x, weight, half(&[31])], &[out], "InferShape returned 8");
        refuses(biased(Type::PURE_LINEAR), &[x, weight, int8(&[32])], &[out], "all be f16 or all be bf16");
        refuses(biased(Type::PURE_LINEAR), &[x, weight, half(&[32])], &[int8(&[16, 32])], "expected outputs");
        let keeps = param(Type::ALL_GATHER_LINEAR, |param| param.keep_intermediate = true);
        refuses(keeps, &[x, weight], &[half(&[256, 32]), x], "expected outputs");
        refuses(biased(two_dim), &[], &[], "bias out of bounds");
        refuses(biased(Type::ALLTOALLVC_ALL_GATHER_GMM), &[], &[], "take no bias");
        refuses(
            param(two_dim, |param| param.quant_type = QuantType::PER_TENSOR),
            &[],
            &[],
            "ignores quantisation",
        );
        let quantised_v2 = param(Type::ALL_GATHER_LINEAR, |param| {
            (param.keep_intermediate, param.quant_type) = (true, QuantType::PER_CHANNEL);
        });
        refuses(quantised_v2, &[], &[], "not quantised");
        let per_token = param(Type::LINEAR_ALL_REDUCE, |param| {
            (param.quant_type, param.out_data_type) = (QuantType::PER_TOKEN, DataType::FLOAT16);
        });
        let scales = [shaped(DataType::INT64, &[32]), shaped(DataType::FLOAT, &[15])];
        let inputs = [int8(&[16, 8]), int8(&[32, 8]), Tensor::ABSENT, scales[0], scales[1]];
        refuses(per_token, &inputs, &[out], "one factor for each row");
        let per_token_bf16 = param(Type::LINEAR_ALL_REDUCE, |param| {
            (param.quant_type, param.out_data_type) = (QuantType::PER_TOKEN, DataType::BF16);
        });
        let inputs = [inputs[0], inputs[1], inputs[2], scales[0], shaped(DataType::FLOAT, &[16])];
        refuses(per_token_bf16, &inputs, &[shaped(DataType::BF16, &[16, 32])], "read as f32");
        for moe in [Type::ALLTOALLVC_ALL_GATHER_GMM, Type::GMM_REDUCE_SCATTER_ALLTOALLVC] {
            let [counts, rows] = [&[16, 16][..], &[16]].map(|dims| shaped(DataType::INT32, dims));
            for weight in [[1, 32, 7], [2, 32, 8]] {
                refuses(plain(moe), &[x, half(&weight), counts, rows], &[out], "for each local expert");
            }
            let divided = Some(MoeInfo { local_expert_nums: 1, ep_size: 8, tp_size: 2 });
            refuses(param(moe, |param| param.moe_info = divided), &[], &[], "ignore tp_size");
            let quantised = param(moe, |param| {
                (param.quant_type, param.out_data_type) = (QuantType::PER_CHANNEL, DataType::BF16);
            });
            refuses(quantised, &[], &[], "dequantise to f16 only");
        }
        refuses(
            param(Type::ALL_GATHER_LINEAR, |param| param.backend = "hccl".into()),
            &[],
            &[],
            "whatever the type",
        );
        refuses(param(Type::PURE_LINEAR, |param| param.comm_domain = "1:2044".into()), &[], &[], "2043 MiB");
        refuses(plain(Type::LINEAR_REDUCE_SCATTER), &[half(&[1, 8]), weight], &[half(&[1, 2])], "one row");
        for (m, n) in [(1_000_000, 256), (256, 100_000)] {
            let k = if m > n { 4097 } else { 21_505 };
            refuses(
                plain(Type::LINEAR_ALL_REDUCE),
                &[half(&[m, k]), half(&[n, k])],
                &[half(&[m, n])],
                "overflows",
            );
        }
        let grid = Some(TwoDimTpInfo { ag_dim: 8, rs_dim: 2, inner_dim_is_ag: true });
        let wide = [half(&[2, 25_601]), half(&[32, 25_601])];
        refuses(param(two_dim, |param| param.two_dim_tp_info = grid), &wide, &[half(&[8, 32])], "204800");
    });
}

#[test]
fn a_moe_weight_that_fits_is_accepted() {
    host_only(&[], || {
        let mut device = Device::open(0);
        let [counts, rows] = [&[16, 16][..], &[24]].map(|dims| shaped(DataType::INT32, dims));
        for (trans_weight, weight) in [(true, [1, 32, 8]), (false, [1, 8, 32])] {
            let moe =
                param(ParallelType::ALLTOALLVC_ALL_GATHER_GMM, |param| param.trans_weight = trans_weight);
            let mut operation = Operation::new(&device.context, &moe).unwrap();
            let inputs = [half(&[16, 8]), half(&weight), counts, rows];
            // SAFETY: the device is current.
            unsafe { operation.setup(&mut device.context, &inputs, &[half(&[24, 32])]) }.unwrap();
        }
    });
}

#[test]
fn an_operation_is_set_up_only_on_the_thread_of_its_first_setup() {
    host_only(&[], || {
        let Device { acl, mut context, .. } = Device::open(0);
        let local = Param::Linear(LinearParam { transpose_b: true, ..LinearParam::default() });
        for (param, moves) in [(local, false), (param(ParallelType::PURE_LINEAR, |_| ()), true)] {
            let mut operation = Operation::new(&context, &param).unwrap();
            let mut set_up = |operation: &mut Operation| {
                acl.use_device(0).unwrap();
                let (inputs, outputs) = ([half(&[2, 3]), half(&[4, 3])], [half(&[2, 4])]);
                // SAFETY: the device is current.
                unsafe { operation.setup(&mut context, &inputs, &outputs) }.map(drop)
            };
            thread::scope(|scope| scope.spawn(|| set_up(&mut operation)).join().unwrap()).unwrap();
            match set_up(&mut operation) {
                Ok(()) => assert!(moves),
                Err(error) => assert!(!moves && error.to_string().contains("another thread"), "{error}"),
            }
        }
    });
}

#[test]
fn an_invalid_parameter_is_explained_for_the_operation_at_hand() {
    host_only(&[("COC_STAND_IN_SOC", "Ascend950PR_9599".as_ref())], || {
        let device = Device::open(0);
        let refusal = |param| Operation::new(&device.context, &param).err().unwrap().to_string();
        let relu = refusal(Param::Relu);
        assert!(relu.contains("Ascend 950") && !relu.contains("rank"), "{relu}");
        assert!(
            refusal(param(ParallelType::PURE_LINEAR, |param| param.rank_size = 3)).contains("power of two")
        );
        fail_next(&device, c"CreateOperation", 1);
        assert!(refusal(Param::Add).contains("kernels package"));
    });
}

fn fail_next(device: &Device, function: &CStr, status: c_int) {
    // SAFETY: the stand-in declares the function so.
    let fail = unsafe {
        let library = libloading::Library::new(device.acl.path()).unwrap();
        *library.get::<extern "C" fn(*const c_char, c_int, c_int)>("coc_stand_in_fail").unwrap()
    };
    fail(function.as_ptr(), 0, status);
}

#[test]
fn statuses_and_exceptions_become_errors() {
    let mut device = Device::open(0);
    let (inputs, outputs) = ([half(&[2, 3]), half(&[3, 4])], [half(&[2, 4])]);
    for function in [c"CreateOperation", c"InferShape", c"Setup", c"Execute"] {
        // The stand-in throws for a negative status.
        for status in [-1, 26] {
            fail_next(&device, function, status);
            let created = Operation::new(&device.context, &Param::Linear(LinearParam::default()));
            // SAFETY: one of the calls fails, so nothing is queued.
            let error = created.and_then(|mut operation| unsafe {
                operation.setup(&mut device.context, &inputs, &outputs)?.execute(std::ptr::null_mut())
            });
            let error = error.unwrap_err();
            assert!(error.to_string().contains(function.to_str().unwrap()), "{error}");
            match status {
                26 => assert!(
                    error.code(Api::Atb) == Some(26) && error.to_string().contains("out of device memory")
                ),
                _ => assert!(matches!(error, Error::Exception { what, .. } if what.contains("injected"))),
            }
        }
    }
    let mut foreign = Operation::new(&Context::new(&device.atb).unwrap(), &Param::Add).unwrap();
    // SAFETY: the device is current.
    let error = unsafe { foreign.setup(&mut device.context, &inputs, &outputs) }.err().unwrap();
    assert!(error.to_string().contains("another context"));
    assert!(
        device.acl.use_device(16).unwrap_err().to_string().contains("107001 (bad device id): no such device")
    );
}

/// Makes a call that the real library accepts, as one of two ranks.
fn fall_into(trap: &str, rank: i32) {
    let device = Device::open(rank);
    let (raw, domain) = (Raw::new(&device), env::var("DOMAIN").unwrap());
    let tensor = |dims: &[usize]| {
        Tensor::new(device.allocate(2 * dims[0] * dims[1]), DataType::FLOAT16, dims).unwrap()
    };
    let mut param = lcoc(0, rank, 2, &domain);
    let (mut inputs, mut outputs) = (vec![tensor(&[4, 256]), tensor(&[8, 256])], vec![tensor(&[4, 8])]);
    raw.setup(raw.create(&param).unwrap(), &inputs, &outputs).unwrap();
    match trap {
        "short bias" | "2D bias" => {
            param.has_residual = true;
            inputs.push(tensor(&[1, if trap == "short bias" { 7 } else { 8 }]));
            if trap == "2D bias" {
                (param.parallel_type, param.has_two_dim, param.ag_dim, param.rs_dim) = (4, true, 1, 2);
                outputs = vec![tensor(&[2, 8])];
            }
        }
        "small gathered output" => {
            (param.parallel_type, param.keep_intermediate) = (2, true);
            outputs = vec![tensor(&[8, 8]), tensor(&[4, 256])];
        }
        "reused domain" => param.rank_size = 4,
        "workspace" => {
            (inputs, outputs) =
                (vec![tensor(&[1_000_000, 4097]), tensor(&[8, 4097])], vec![tensor(&[1_000_000, 8])]);
        }
        _ => (inputs[0], outputs[0]) = (tensor(&[4 + rank as usize, 256]), tensor(&[4 + rank as usize, 8])),
    }
    let operation = raw.create(&param).unwrap();
    let bytes = raw.setup(operation, &inputs, &outputs).unwrap();
    assert_eq!(raw.execute(operation, device.allocate(bytes as usize), bytes), 0);
    // SAFETY: the stream is live.
    unsafe { device.acl.aclrtSynchronizeStreamWithTimeout(device.stream, 100_000).unwrap() };
}

#[test]
fn the_stand_in_ends_a_process_that_falls_into_one() {
    if let Some(rank) = role() {
        return fall_into(&env::var("TRAP").unwrap(), rank.parse().unwrap());
    }
    for (trap, complaint) in [
        ("short bias", "overruns an input"),
        ("2D bias", "bias out of bounds"),
        ("small gathered output", "overruns output 1"),
        ("reused domain", "formed for 2 ranks"),
        ("workspace", "workspace overflowed"),
        ("unequal shapes", "mismatched calls"),
    ] {
        let (domain, _claim) = free_domain();
        let variables = [("TRAP", trap.as_ref()), ("DOMAIN", domain.as_ref())];
        for output in finish((0..2).map(|rank| start(rank, &variables)).collect()) {
            let stderr = String::from_utf8_lossy(&output.stderr);
            assert!(stderr.contains("stand-in violation") && stderr.contains(complaint), "{trap}: {stderr}");
        }
    }
}
