use coc_ops::Op;

use crate::coc_with;

#[test]
fn there_is_a_row_for_each_op_shape_and_dtype() {
    let flags = "--shape 12x40x24 --shape 0x8x8 --dtype f32 --dtype f16 --world-size 4 --weight-layout kn";
    let rows = coc_with(&format!("bench --backend cpu --json --iters 2 {flags}")).expect(0, &[]).objects();
    assert_eq!(rows.len(), 6 * 2 * 2);
    for (index, row) in rows.iter().enumerate() {
        assert_eq!(row["op"], Op::FUSED[index / 4].name());
        assert_eq!(
            (&row["backend"], &row["world_size"], &row["wrong"]),
            (&"cpu".into(), &4.into(), &0.into())
        );
        assert_eq!(row["dtype"], ["f32", "f16"][index % 2]);
        assert_eq!(row["flops"], [2 * 12 * 40 * 24, 0][index / 2 % 2]);
        assert!(
            ["seconds", "unfused_seconds", "gemm_seconds"].iter().all(|key| row[key].as_f64().unwrap() > 0.0)
        );
    }
}

#[test]
fn the_table_has_a_header_and_leaves_out_a_row_that_cannot_run() {
    let ended =
        coc_with("bench --backend cpu --iters 2 --shape 1x16x16").expect(0, &["left out", "reduce_scatter"]);
    let (header, rows): (Vec<_>, Vec<_>) = ended.stdout.lines().partition(|line| line.starts_with('#'));
    assert!(["busbw", "GFLOP/s", "speed-up", "#wrong"].iter().all(|word| header.concat().contains(word)));
    assert_eq!(rows.len(), 5);
    assert!(rows.iter().all(|row| row.ends_with(" 0")));
}

#[test]
fn a_shape_too_large_for_memory_is_refused() {
    for shape in ["1000000x1000000x1000000", "2000000000x0x2000000000", "1x99999999999999999999x1"] {
        coc_with(&format!("bench --shape {shape}")).expect(2, &["too large for memory"]);
    }
}

#[test]
fn the_ranks_of_a_launcher_share_the_hosts_memory() {
    let launcher = [("RANK", "1"), ("WORLD_SIZE", "1024"), ("LOCAL_WORLD_SIZE", "1024")];
    let words = "bench --op pure_matmul --shape 1x32768x32768 --timeout 1".split(' ');
    crate::finish(crate::start(|command| command.args(words).envs(launcher)))
        .expect(2, &["too large for memory"]);
}

#[test]
fn a_launchers_only_task_starts_the_ranks_that_it_is_asked_for() {
    let words = "bench --op matmul_all_reduce --shape 1x8x8 --iters 1 --world-size 3 --json".split(' ');
    let launcher = [("RANK", "0"), ("WORLD_SIZE", "1")];
    let ended = crate::finish(crate::start(|command| command.args(words).envs(launcher)));
    assert_eq!(ended.expect(0, &[]).objects()[0]["world_size"], 3);
}
