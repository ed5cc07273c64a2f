use coc_ops::layers::Placement::{self, Partial, Replicate, Shard};
use coc_ops::layers::{Mesh, ShardedTensor};
use coc_ops::{DType, ErrorKind, Op, row_block};

use crate::array::Array;
use crate::ranks::{assert_fails, assert_refused, mock, on_ranks, ops_of};

const AXES: [&str; 3] = ["a", "b", "c"];

/// Runs `rank_main` on meshes of 1 to 6 ranks in shuffled order. All ranks draw the same numbers.
pub fn on_meshes(rank_main: impl Fn(&Mesh, &mut fastrand::Rng) + Sync) {
    let shapes: [&[usize]; 7] = [&[1], &[2], &[3], &[4], &[2, 2], &[3, 2], &[2, 1, 2]];
    for (seed, shape) in (0..).zip(shapes) {
        on_ranks(shape.iter().product(), |ctx| {
            let (mut rng, mut ranks) = (fastrand::Rng::with_seed(seed), Vec::from_iter(0..ctx.size()));
            rng.shuffle(&mut ranks);
            let axes = Vec::from_iter(AXES.into_iter().zip(shape.iter().copied()));
            rank_main(&Mesh::with_ranks(&ctx, &axes, &ranks).unwrap(), &mut rng);
        });
    }
}

/// This rank's shard, as if nothing were partial.
pub fn own_part(mesh: &Mesh, whole: &Array, placements: &[Placement]) -> Array {
    placements.iter().enumerate().fold(whole.clone(), |part, (axis, &placement)| match placement {
        Shard(dim) => {
            part.narrow(dim, row_block(part.shape[dim], mesh.shape()[axis], mesh.coordinate()[axis]))
        }
        _ => part,
    })
}

/// `whole` on the mesh. Every rank has a share of a partial value.
pub fn spread(mesh: &Mesh, whole: &Array, placements: &[Placement], dtype: DType) -> ShardedTensor {
    let mut value = whole.clone();
    for axis in (0..placements.len()).filter(|&axis| placements[axis] == Partial) {
        let share = |at: usize| Array::integers((8 * axis + at) as u64, &whole.shape, -3..4);
        value = match mesh.coordinate()[axis] {
            0 => (1..mesh.shape()[axis]).fold(value, |rest, at| rest.plus(&share(at).map(|share| -share))),
            at => share(at),
        };
    }
    let local = own_part(mesh, &value, placements).upload(mesh.context(), dtype);
    mesh.from_local(local, &whole.shape, placements).unwrap()
}

/// Adds the partials on the host, so that no code under test takes part.
#[track_caller]
pub fn assert_holds(mesh: &Mesh, tensor: &ShardedTensor, whole: &Array, what: &str) {
    let mut local = Array::download(mesh.context(), tensor.local());
    for (axis, _) in AXES.iter().zip(tensor.placements()).filter(|(_, placement)| **placement == Partial) {
        let bytes = Vec::from_iter(local.data.iter().flat_map(|value| value.to_le_bytes()));
        let all = mesh.along(axis).unwrap().all_gather_bytes(&bytes).unwrap();
        let sum = |at| all.iter().map(|bytes| f64::from_le_bytes(bytes.as_chunks().0[at])).sum();
        local = Array::from_fn(&local.shape, sum);
    }
    let expected = own_part(mesh, whole, tensor.placements());
    assert_eq!(
        (tensor.local().shape(), local.data),
        (&expected.shape[..], expected.data),
        "{what}, {mesh:?}"
    );
}

pub fn poisoned(mesh: &Mesh, whole: &Array, placements: &[Placement], dtype: DType) -> ShardedTensor {
    spread(mesh, &whole.map(|_| f64::NAN), placements, dtype)
}

fn random_placements(mesh: &Mesh, dims: usize, rng: &mut fastrand::Rng) -> Vec<Placement> {
    let placement =
        |_| *rng.choice(&[Replicate, Partial, Shard(0), Shard(dims / 2), Shard(dims - 1)]).unwrap();
    mesh.shape().iter().map(placement).collect()
}

#[test]
fn any_redistribution_keeps_the_global_value() {
    on_meshes(|mesh, rng| {
        for seed in 0..40 * mesh.shape().len() as u64 {
            let shape = Vec::from_iter((0..rng.usize(1..4)).map(|_| rng.usize(usize::from(seed % 8 > 0)..8)));
            let (whole, dtype) =
                (Array::integers(seed, &shape, -50..50), *rng.choice(DType::FLOATS).unwrap());
            let [from, to] = [(); 2].map(|()| random_placements(mesh, shape.len(), rng));
            let (input, mut output) =
                (spread(mesh, &whole, &from, dtype), poisoned(mesh, &whole, &to, dtype));
            mesh.redistribute(&input, &mut output).unwrap();
            assert_holds(mesh, &output, &whole, &format!("{input:?} to {output:?}"));
        }
    });
}

#[test]
fn a_tensor_from_the_host_holds_its_global_value() {
    on_meshes(|mesh, rng| {
        for seed in 0..10 {
            let whole = Array::integers(seed, &[rng.usize(..6), 3, 5], -50..50);
            let data = Vec::from_iter(whole.data.iter().map(|&value| value as f32));
            let tensor = mesh.tensor(&data, &whole.shape, &random_placements(mesh, 3, rng)).unwrap();
            assert_holds(mesh, &tensor, &whole, &format!("{tensor:?}"));
        }
    });
}

#[test]
fn a_change_on_one_axis_takes_at_most_one_collective() {
    for (from, to, expected) in [
        (Shard(0), Replicate, &[Op::AllGather][..]),
        (Shard(1), Shard(0), &[Op::AllGather]),
        (Partial, Shard(1), &[Op::ReduceScatter]),
        (Partial, Replicate, &[Op::AllReduce]),
        (Replicate, Shard(1), &[]),
        (Shard(1), Shard(1), &[]),
    ] {
        let ranks = mock(4);
        let redistribute = |ctx| {
            let mesh = Mesh::new(&ctx, &[("a", 2), ("b", 2)]).unwrap();
            let zeros = |placement| mesh.zeros(DType::F16, &[5, 6], &[Shard(0), placement]).unwrap();
            mesh.redistribute(&zeros(from), &mut zeros(to)).unwrap();
        };
        ranks.run(redistribute).unwrap();
        assert_eq!(ops_of(&ranks, 3), expected, "{from:?} to {to:?}");
    }
}

#[test]
fn a_relabelling_and_its_inverse_restore_the_tensor_without_communication() {
    for size in 1..=4 {
        let ranks = mock(size);
        let relabel = |ctx| {
            let (mesh, mut rng) = (Mesh::new(&ctx, &[("a", size)]).unwrap(), fastrand::Rng::with_seed(7));
            let calls_before = ranks.calls(mesh.context().rank()).len();
            for seed in 0..60 {
                // The same extents in another order, of which the sharded one may be uneven.
                let old = Vec::from_iter((0..rng.usize(1..5)).map(|_| rng.usize(1..7)));
                let (mut order, sharded) = (Vec::from_iter(0..old.len()), rng.usize(..old.len()));
                rng.shuffle(&mut order);
                let new = Vec::from_iter(order.iter().map(|&dim| old[dim]));
                let dim = order.iter().position(|&dim| dim == sharded).unwrap();
                let mut asked = Vec::from_iter(new.iter().map(|&extent| extent as isize));
                asked[rng.usize(..new.len())] = -1;
                let asked_dim = dim as isize - if rng.bool() { new.len() as isize } else { 0 };

                let whole = Array::integers(seed, &old, -50..50);
                let mut tensor = spread(&mesh, &whole, &[Shard(sharded)], DType::F32);
                let address = tensor.local().view().as_ptr();
                let view = tensor.relabel("a", asked_dim, &asked).unwrap();
                assert_eq!((view.shape(), view.placements()), (&new[..], &[Shard(dim)][..]));
                assert_eq!(view.local().shape()[dim], row_block(new[dim], size, mesh.coordinate()[0]).len());
                assert_eq!(view.local().view().as_ptr(), address);
                view.restore();
                assert_eq!((tensor.shape(), tensor.placements()), (&old[..], &[Shard(sharded)][..]));
                assert_holds(&mesh, &tensor, &whole, "the restored tensor");
            }
            assert_eq!(ranks.calls(mesh.context().rank()).len(), calls_before);
        };
        ranks.run(relabel).unwrap();
    }
}

#[test]
fn a_relabelling_moves_one_axis_and_has_global_strides() {
    on_ranks(4, |ctx| {
        let mesh = Mesh::new(&ctx, &[("a", 2), ("b", 2)]).unwrap();
        let mut tensor = mesh.zeros(DType::F32, &[2, 5, 24], &[Shard(0), Shard(2)]).unwrap();
        let view = tensor.relabel("b", 1, &[2, 6, -1, 4]).unwrap();
        assert_eq!((view.shape(), view.placements()), (&[2, 6, 5, 4][..], &[Shard(0), Shard(1)][..]));
        assert_eq!((view.strides(), view.local().shape()), (vec![120, 20, 4, 1], &[1, 3, 5, 4][..]));
        drop(view);
        assert_eq!(tensor.strides(), [120, 24, 1]);

        let mut unsharded = mesh.zeros(DType::F32, &[3, 4], &[Replicate, Partial]).unwrap();
        assert_eq!(unsharded.relabel("b", 0, &[-1]).unwrap().placements(), [Replicate, Partial]);
        for shape in [&[5, -1][..], &[-1, -1], &[-2, 6], &[0, -1], &[13], &[isize::MAX, isize::MAX, -1]] {
            assert_refused(unsharded.relabel("b", 0, shape), "does not hold 12 elements");
        }
        assert_refused(unsharded.relabel("b", -3, &[6, 2]), "has no dimension -3");
    });
}

#[test]
fn uneven_shards_keep_their_global_shape_and_refuse_a_view_on_all_ranks() {
    let errors = on_ranks(4, |ctx| {
        let (mesh, whole) = (Mesh::new(&ctx, &[("a", 4)]).unwrap(), Array::integers(1, &[10, 2], -50..50));
        let mut tensor = spread(&mesh, &whole, &[Shard(0)], DType::F32);
        assert_eq!(
            (tensor.shape(), tensor.local().shape()),
            (&[10, 2][..], &[[3, 3, 2, 2][ctx.rank()], 2][..])
        );
        assert_eq!(tensor.relabel("a", -1, &[2, -1]).unwrap().shape(), [2, 10]);
        // The last two ranks alone would find that their 4 elements fit.
        let error = tensor.relabel("a", 0, &[5, 4]).unwrap_err().to_string();
        assert_holds(&mesh, &tensor, &whole, "after the refusal");
        error
    });
    assert!(
        errors[0].contains("rank 0 has 6 elements, but its part of [5, 4] as [Shard(0)] has 8"),
        "{errors:?}"
    );
    assert!(errors.iter().all(|error| *error == errors[0]));
}

#[test]
fn impossible_tensors_are_refused() {
    on_ranks(2, |ctx| {
        let mesh = Mesh::new(&ctx, &[("a", 2)]).unwrap();
        assert_refused(mesh.zeros(DType::F32, &[4], &[]), "one placement for each");
        assert_refused(
            mesh.zeros(DType::F32, &[4], &[Shard(1)]),
            "Shard(1) on axis \"a\" names no dimension",
        );
        assert_refused(mesh.zeros(DType::F32, &[0, 1 << 30, 1 << 30, 1 << 30], &[Replicate]), "elements");
        let local = ctx.zeros(DType::F32, &[3, 2]).unwrap();
        assert_refused(mesh.from_local(local, &[4, 2], &[Shard(0)]), "is [2, 2]");
        let other = Mesh::new(&ctx, &[("b", 2)]).unwrap().zeros(DType::F32, &[4], &[Shard(0)]).unwrap();
        let mut own = mesh.zeros(DType::F32, &[4], &[Replicate]).unwrap();
        assert_refused(mesh.redistribute(&other, &mut own), "the input is on another mesh");
    });
}

#[test]
fn different_placements_are_a_mismatch_even_where_the_local_shapes_agree() {
    on_ranks(2, |ctx| {
        let mesh = Mesh::new(&ctx, &[("a", 2)]).unwrap();
        let zeros = |placement| mesh.zeros(DType::F32, &[4, 4], &[placement]).unwrap();
        let result = mesh.redistribute(&zeros(Shard(0)), &mut zeros([Replicate, Shard(1)][ctx.rank()]));
        assert_fails(
            result,
            ErrorKind::Mismatch,
            "rank 1 called redistribute from f32 [4, 4] as [Shard(0)] to",
        );
    });
}

/// Rank 3 shares no axis with rank 0, so it can only learn of the refusal through the mesh.
#[test]
fn one_ranks_refusal_closes_every_axis_whether_or_not_calls_are_compared() {
    for checked in [true, false] {
        let all_ready = std::sync::Barrier::new(4);
        let refuse = |ctx| {
            let mesh = Mesh::new(&ctx, &[("a", 2), ("b", 2)]).unwrap();
            let input = mesh.zeros(DType::F16, &[4, 4], &[Partial, Partial]).unwrap();
            let rows = if mesh.coordinate() == [0, 0] { 5 } else { 4 };
            let mut output = mesh.zeros(DType::F16, &[rows, 4], &[Replicate, Replicate]).unwrap();
            all_ready.wait();
            let result = mesh.redistribute(&input, &mut output).and_then(|()| mesh.synchronize());
            let kind = if rows == 5 { ErrorKind::InvalidArgument } else { ErrorKind::PeerFailed };
            assert_fails(result, kind, "the output is f16 [5, 4]");
            assert!(["a", "b"].iter().all(|axis| mesh.along(axis).unwrap().barrier().is_err()));
        };
        mock(4).configure(|builder| builder.checked(checked)).run(refuse).unwrap();
    }
}
