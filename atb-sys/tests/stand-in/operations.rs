//! The six operations between processes, and the fields that reach `CreateOperation`.

use std::{env, fs, ptr};

use atb_sys::{
    CommMode, DataType, Error, LinearParallelParam, MoeInfo, Operation, ParallelType, Param, QuantType,
    TwoDimTpInfo,
};

use crate::harness::{Device, atb_home, expect_success, free_domain, host_only, role, start};

const RANKS: i32 = 4;
const M: usize = 4;
const K: usize = 3;
const N: usize = 5;

fn x(rank: i32) -> Vec<f32> {
    (0..M * K).map(|index| ((index as i32 * 3 + rank) % 7 - 3) as f32).collect()
}

/// Stored as `[N, K]`.
fn weight(rank: i32) -> Vec<f32> {
    (0..N * K).map(|index| ((index as i32 + 2 * rank) % 5 - 2) as f32).collect()
}

fn stack(ranks: &[i32]) -> Vec<f32> {
    ranks.iter().flat_map(|&rank| x(rank)).collect()
}

/// The sum, over each `(gathered ranks, weight's rank)`, of their product.
fn sum_of_products(terms: &[(&[i32], i32)]) -> Vec<f32> {
    let mut sum = vec![0.0; terms[0].0.len() * M * N];
    for &(gathered, owner) in terms {
        let (x, weight) = (stack(gathered), weight(owner));
        for (index, value) in sum.iter_mut().enumerate() {
            *value += (0..K).map(|k| x[index / N * K + k] * weight[index % N * K + k]).sum::<f32>();
        }
    }
    sum
}

fn run_rank(rank: i32) {
    let mut device = Device::open(rank);
    let abi = env::var("ATB_HOME_PATH").unwrap().pop().unwrap();
    assert_eq!(device.atb.cxx_abi().to_string(), abi.to_string());
    assert_eq!(device.atb.version().unwrap(), "stand-in");
    let bias = [100.0, 200.0, 300.0, 400.0, 500.0];
    let inputs =
        [device.upload(&x(rank), &[M, K]), device.upload(&weight(rank), &[N, K]), device.upload(&bias, &[N])];
    let has_two_dim = device.atb.has_two_dim();
    let mut run = |parallel_type, change: &dyn Fn(&mut LinearParallelParam)| {
        let mut param = LinearParallelParam::lcoc(parallel_type, rank, RANKS, &env::var("DOMAIN").unwrap());
        change(&mut param);
        let count = 2 + usize::from(param.has_residual);
        device.run(&Param::LinearParallel(param), &inputs[..count])
    };
    let block =
        |values: &[f32], index: i32, rows: usize| values[index as usize * rows * N..][..rows * N].to_vec();
    let all = [0, 1, 2, 3];
    let summed = sum_of_products(&[(&[0], 0), (&[1], 1), (&[2], 2), (&[3], 3)]);
    let biased: Vec<_> = summed.iter().zip(bias.iter().cycle()).map(|(sum, bias)| sum + bias).collect();
    let gathered = sum_of_products(&[(&all, rank)]);

    assert_eq!(run(ParallelType::PURE_LINEAR, &|_| ()), [sum_of_products(&[(&[rank], rank)])]);
    assert_eq!(run(ParallelType::LINEAR_ALL_REDUCE, &|param| param.has_residual = true), [biased]);
    assert_eq!(run(ParallelType::LINEAR_REDUCE_SCATTER, &|_| ()), [block(&summed, rank, 1)]);
    assert_eq!(run(ParallelType::ALL_GATHER_LINEAR, &|_| ()), [&gathered[..]]);
    assert_eq!(
        run(ParallelType::ALL_GATHER_LINEAR, &|param| param.keep_intermediate = true),
        [gathered, stack(&all)]
    );
    let (low, high) = (rank % 2, rank / 2);
    let adjacent_gather = block(&sum_of_products(&[(&[0, 1], low), (&[2, 3], low + 2)]), high, M);
    let adjacent_sum = block(&sum_of_products(&[(&[0, 2], 2 * high), (&[1, 3], 2 * high + 1)]), low, M);
    for (inner_dim_is_ag, expected) in
        [(true, adjacent_gather), (false, adjacent_sum)].into_iter().filter(|_| has_two_dim)
    {
        let grid = Some(TwoDimTpInfo { ag_dim: 2, rs_dim: 2, inner_dim_is_ag });
        let outputs =
            run(ParallelType::ALL_GATHER_LINEAR_REDUCE_SCATTER, &|param| param.two_dim_tp_info = grid);
        assert_eq!(outputs, [expected]);
    }
}

#[test]
fn all_six_are_right_in_both_abis() {
    if let Some(rank) = role() {
        return run_rank(rank.parse().unwrap());
    }
    for home in [0, 1].map(atb_home) {
        let (domain, _claim) = free_domain();
        let variables = [("ATB_HOME_PATH", home.as_os_str()), ("DOMAIN", domain.as_ref())];
        expect_success((0..RANKS).map(|rank| start(rank, &variables)).collect());
    }
}

/// `ATB_SYS_HEADERS` says which release's headers the shim was built with.
#[test]
fn every_field_arrives_or_is_refused_by_name() {
    let log = tempfile::NamedTempFile::new().unwrap();
    host_only(&[("COC_STAND_IN_ATB_LOG", log.path().as_os_str())], || {
        let device = Device::open(0);
        let release = env::var("ATB_SYS_HEADERS").unwrap_or("8.1".into());
        let (two_dim, moe) = (release != "8.0", release == "8.2");
        assert_eq!((device.atb.has_two_dim(), device.atb.has_moe()), (two_dim, moe));
        let create = |param: &LinearParallelParam| -> Result<String, Error> {
            Operation::new(&device.context, &Param::LinearParallel(param.clone()))?;
            let log = fs::read_to_string(env::var_os("COC_STAND_IN_ATB_LOG").unwrap()).unwrap();
            Ok(log.lines().last().unwrap().into())
        };

        // Longer than a std::string's inline buffer, which only one ABI has.
        let mut param =
            LinearParallelParam::lcoc(ParallelType::LINEAR_REDUCE_SCATTER, 5, 8, "a name of some length");
        (param.rank_root, param.trans_weight, param.has_residual) = (3, false, true);
        (param.backend, param.comm_mode) = ("mc2".into(), CommMode::MULTI_THREAD);
        (param.hccl_comm, param.rank_table_file) = (ptr::without_provenance_mut(4096), "ranks.json".into());
        (param.quant_type, param.quant_group_size, param.out_data_type) =
            (QuantType::PER_GROUP, 64, DataType::BF16);
        assert_eq!(
            create(&param).unwrap(),
            format!(
                "create rank=5 rankSize=8 rankRoot=3 backend=mc2 commMode=1 type=1 transWeight=0 hasResidual=1 \
                 keepIntermediate=0 twoDimTPInfo=0,0,{} quantType=2 quantGroupSize=64 outDataType=27 moeInfo={} \
                 hcclComm=4096 rankTableFile=ranks.json commDomain=a name of some length",
                u8::from(two_dim),
                if moe { "1,1,1" } else { "0,0,0" }
            )
        );

        let mut grid = LinearParallelParam::lcoc(ParallelType::ALL_GATHER_LINEAR_REDUCE_SCATTER, 0, 8, "");
        grid.two_dim_tp_info = Some(TwoDimTpInfo { ag_dim: 4, rs_dim: 2, inner_dim_is_ag: false });
        let mut experts = LinearParallelParam::lcoc(ParallelType::ALLTOALLVC_ALL_GATHER_GMM, 0, 8, "");
        experts.moe_info = Some(MoeInfo { local_expert_nums: 3, ep_size: 8, tp_size: 1 });
        for (param, present, field, values) in
            [(grid, two_dim, "twoDimTPInfo", "4,2,0"), (experts, moe, "moeInfo", "3,8,1")]
        {
            match create(&param) {
                Ok(line) => assert!(present && line.contains(&format!("{field}={values} ")), "{line}"),
                Err(error) => {
                    assert!(!present && error.to_string().contains(&format!("lack {field}")), "{error}")
                }
            }
        }
    });
}
