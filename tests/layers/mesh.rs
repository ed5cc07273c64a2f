use coc_ops::layers::Mesh;
use coc_ops::{DType, ErrorKind, Linear, Op};

use crate::array::Array;
use crate::ranks::{assert_fails, assert_refused, on_ranks};

#[test]
fn the_domain_along_an_axis_keeps_mesh_order() {
    let seen = on_ranks(6, |ctx| {
        let mesh = Mesh::with_ranks(&ctx, &[("dp", 2), ("tp", 3)], &[5, 3, 4, 0, 2, 1]).unwrap();
        let members =
            |axis| mesh.along(axis).unwrap().all_gather_bytes(&[ctx.rank() as u8]).unwrap().concat();
        assert_eq!(["dp", "tp"].map(|axis| mesh.along(axis).unwrap().rank()), mesh.coordinate());
        (mesh.coordinate().to_vec(), members("dp"), members("tp"))
    });
    assert_eq!(seen[3], (vec![0, 1], vec![3, 2], vec![5, 3, 4]));
    assert_eq!(seen[1], (vec![1, 2], vec![4, 1], vec![0, 2, 1]));
}

#[test]
fn one_axis_of_all_ranks_keeps_mesh_order_too() {
    let ranks = on_ranks(3, |ctx| {
        Mesh::with_ranks(&ctx, &[("tp", 3)], &[2, 0, 1]).unwrap().along("tp").unwrap().rank()
    });
    assert_eq!(ranks, [1, 2, 0]);
}

#[test]
fn the_2d_op_takes_two_axes_and_counts_in_the_meshs_context() {
    let (x, w) = (Array::integers(1, &[8, 6], -3..4), Array::integers(2, &[6, 4], -3..4));
    on_ranks(4, |ctx| {
        let mesh = Mesh::with_ranks(&ctx, &[("a", 2), ("one", 1), ("b", 2)], &[3, 1, 0, 2]).unwrap();
        for (gather, scatter) in [("a", "b"), ("b", "a"), ("one", "b")] {
            let (domain, grid) = mesh.grid(gather, scatter).unwrap();
            let [gather, scatter] = [gather, scatter].map(|axis| mesh.along(axis).unwrap());
            let input = x.block(0, &gather).block(1, &scatter).upload(&ctx, DType::F16);
            let weight = w.block(0, &scatter).block(1, &gather).upload(&ctx, DType::F16);
            let expected = x.matmul(&w).block(0, &scatter).block(1, &gather);
            let mut output = expected.poison(&ctx, DType::F16);
            domain.all_gather_matmul_reduce_scatter(&input, &Linear::kn(&weight), &mut output, grid).unwrap();
            mesh.synchronize().unwrap();
            expected.assert_is(&ctx, &output, "the output");
            let flops = 2 * 8 * 6 * 4 / domain.size() as u64;
            assert_eq!(ctx.reset_flops().of(Op::AllGatherMatmulReduceScatter), flops);
        }
    });
}

#[test]
fn impossible_meshes_are_refused() {
    on_ranks(2, |ctx| {
        assert_refused(Mesh::new(&ctx, &[]), "1 to 8 axes");
        assert_refused(Mesh::new(&ctx, &[("a", 2), ("a", 1)]), "two axes are called \"a\"");
        assert_refused(Mesh::new(&ctx, &[("a", 2), ("b", usize::MAX)]), "must multiply to the 2 ranks");
        assert_refused(Mesh::with_ranks(&ctx, &[("a", 2)], &[1, 1]), "each of the 2 ranks once");
        let mesh = Mesh::new(&ctx, &[("a", 2)]).unwrap();
        assert_refused(mesh.along("b"), "no axis \"b\"");
        assert_refused(mesh.grid("a", "a"), "both axes");
        assert_refused(mesh.through(&ctx.split(0, 0).unwrap()), "not one on the context");
    });
}

#[test]
fn ranks_that_ask_for_different_meshes_get_a_mismatch() {
    on_ranks(2, |ctx| {
        let axes = [("dp", 1 + ctx.rank()), ("tp", 2 - ctx.rank())];
        assert_fails(
            Mesh::new(&ctx, &axes),
            ErrorKind::Mismatch,
            r#"rank 1 called mesh with axes [("dp", 2)"#,
        );
    });
}
