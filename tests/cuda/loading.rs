//! Hosts that lack a library, a function or a GPU.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use coc_ops::mock::MockDomains;
use coc_ops::{Backend, Context, Domain, ErrorKind, Op};

use crate::job::Job;
use crate::support::{
    LIBRARY_PATH, alone, assert_error, assert_passed, cuda, in_own_process, in_threads, ranks, role,
    stand_in_folder, this_test,
};

const DRIVER: (&str, &str) = ("libcuda.so.1", "libcuda.so.1");
const BLAS: (&str, &str) = ("libcublasLt.so.13", "libcublasLt.so.13");
const NVRTC: (&str, &str) = ("libnvrtc.so.13", "libnvrtc.so.13");

/// Runs `body` on a host whose only libraries are these stand-ins, each under a path in a new folder.
/// That folder is the configured one, the Python environment and the home.
fn on_host_with(libraries: &[(&str, &str)], variables: &[(&str, &str)], body: impl FnOnce(&str)) {
    if let Some(folder) = role() {
        return body(&folder);
    }
    let name = std::thread::current().name().unwrap().replace(':', "_");
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}-{}", std::process::id()));
    fs::create_dir_all(&folder).unwrap();
    for needed in ["libcoc-stand-in.so", "libcoc-blocks.so", "libcoc-kernels.so"] {
        symlink(stand_in_folder().join(needed), folder.join(needed)).unwrap();
    }
    for (path, target) in libraries {
        fs::create_dir_all(folder.join(path).parent().unwrap()).unwrap();
        symlink(stand_in_folder().join(target), folder.join(path)).unwrap();
    }
    let mut command = this_test(folder.to_str().unwrap());
    for name in ["LD_LIBRARY_PATH", "PATH", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"] {
        command.env_remove(name);
    }
    command
        .envs([LIBRARY_PATH, "VIRTUAL_ENV", "HOME"].map(|name| (name, &folder)))
        .envs(variables.iter().copied());
    let output = command.output().unwrap();
    fs::remove_dir_all(folder).unwrap();
    assert_passed(&output);
}

fn assert_auto_takes_the_cpu(size: usize, reason: &str) {
    ranks(size, Context::builder().threads(1), |ctx| {
        let (_, why) = ctx.passed_over().iter().find(|(backend, _)| *backend == Backend::Cuda).unwrap();
        assert!(ctx.backend() == Backend::Cpu && why.contains(reason), "{why}");
        Job::new(Op::MatmulAllReduce, 2).on(&ctx).run(&ctx).unwrap();
    });
}

#[test]
fn with_no_driver_cuda_names_what_it_tried_and_auto_takes_the_cpu() {
    on_host_with(&[], &[("CUDA_VISIBLE_DEVICES", "")], |folder| {
        // A host with a real driver finds it, but no GPU.
        // SAFETY: the driver has no initialiser with preconditions.
        let has_driver = unsafe { libloading::Library::new("libcuda.so.1") }.is_ok();
        let tried =
            [&format!("{folder}/libcuda.so.1: no such file"), "; libcuda.so.1: cannot open", LIBRARY_PATH];
        assert_error(alone(cuda()), ErrorKind::Unavailable, if has_driver { &["cuInit"] } else { &tried });
        assert_error(Backend::Cuda.info(), ErrorKind::Unavailable, &["libcuda.so.1"]);
        assert_auto_takes_the_cpu(2, "libcuda.so.1");
    });
}

#[test]
fn a_library_that_lacks_a_function_is_refused_at_the_start() {
    on_host_with(&[DRIVER, ("libcublasLt.so.13", "libnvrtc.so.13"), NVRTC], &[], |folder| {
        let words = format!("{folder}/libcublasLt.so.13 has no function cublasLt");
        assert_error(alone(cuda()), ErrorKind::Unavailable, &[&words]);
        assert_auto_takes_the_cpu(1, &words);
    });
}

#[test]
fn one_rank_needs_no_nccl_but_two_do() {
    on_host_with(&[DRIVER, BLAS, NVRTC, ("libnccl.so.2", "../")], &[], |folder| {
        assert_eq!(alone(Context::builder()).unwrap().backend(), Backend::Cuda);
        let two = MockDomains::new(2).configure(|_| cuda()).run(drop);
        assert_error(two, ErrorKind::Unavailable, &["cannot load NCCL", folder]);
        assert_auto_takes_the_cpu(2, "NCCL");
    });
}

#[test]
fn a_cuda_12_driver_gets_cuda_12_libraries() {
    let libraries = [DRIVER, BLAS, NVRTC, ("libcublasLt.so.12", BLAS.1), ("libnvrtc.so.12", NVRTC.1)];
    on_host_with(&libraries, &[("COC_STAND_IN_DRIVER_VERSION", "12040")], |_| {
        let listed = Backend::Cuda.info().unwrap().libraries.join("\n");
        assert!(
            ["driver 12.4", "libcublasLt.so.12", "libnvrtc.so.12"].iter().all(|word| listed.contains(word)),
            "{listed}"
        );
    });
}

#[test]
fn pips_wheels_are_found_in_the_python_environment() {
    let wheels = "lib/python3.12/site-packages/nvidia";
    let paths = ["cu13/lib/libcublasLt.so.13", "cu13/lib/libnvrtc.so.13", "nccl/lib/libnccl.so.2"];
    let paths = paths.map(|path| format!("{wheels}/{path}"));
    on_host_with(
        &[DRIVER, (&paths[0], BLAS.1), (&paths[1], NVRTC.1), (&paths[2], "libnccl.so.2")],
        &[],
        |_| {
            let info = Backend::Cuda.info().unwrap();
            assert!(paths.iter().all(|path| info.libraries.concat().contains(path)), "{info:?}");
            assert!(info.stand_in && info.devices == ["Stand-in GPU (sm_90)"; 16], "{info:?}");
            ranks(2, cuda(), |ctx| Job::new(Op::MatmulAllReduce, 2).on(&ctx).run(&ctx).unwrap());
        },
    );
}

#[test]
fn auto_passes_over_two_ranks_on_one_gpu_in_plain_words() {
    in_own_process(&[("COC_STAND_IN_DEVICES", "1")], || {
        assert_auto_takes_the_cpu(2, "rank 0 and rank 1 are on one GPU");
        assert_error(alone(cuda().device(1)), ErrorKind::Unavailable, &["there is no cuda:1"]);
    });
}

#[test]
fn the_peers_of_a_rank_with_no_gpu_name_it() {
    let errors = in_threads(Domain::threads(2).unwrap(), |domain| {
        cuda().device([0, 99][domain.rank()]).join(domain).map(drop).unwrap_err()
    });
    assert_eq!([0, 1].map(|rank| errors[rank].rank_at_fault()), [Some(1), None]);
    assert!(errors[0].to_string().contains("unavailable: on rank 1: there is no cuda:99"), "{errors:?}");
    assert!(errors[1].to_string().contains("unavailable: there is no cuda:99"), "{errors:?}");
}

#[test]
fn a_gpu_without_bf16_is_refused() {
    in_own_process(&[("COC_STAND_IN_ARCHITECTURE", "75")], || {
        assert_error(alone(cuda()), ErrorKind::Unavailable, &["sm_75", "sm_80 is needed"]);
    });
}

#[test]
fn blackwell_before_cuda_13_2_runs_one_matmul_at_a_time() {
    in_own_process(&[("COC_STAND_IN_ARCHITECTURE", "100")], || {
        crate::support::backends(Backend::Cuda, 2, coc_ops::Reduction::Fast, |rank, backend, ctx| {
            let place =
                coc_core::RankInfo { rank, size: 2, device: ctx.device(), reduction: ctx.reduction() };
            let problem = Job::new(Op::AllGatherMatmul, 8).at(ctx, place).problem(rank, 2, place.reduction);
            let plan = backend.plan(&problem, Some(coc_core::Strategy::overlapped(2).into())).unwrap();
            assert!(plan.to_string().contains("Comm") && !plan.to_string().contains("Side"), "{plan}");
        });
    });
}
