use coc_ops::Op;
use serde_json::{Value, json};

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
fn keywords_pick_the_ops_that_take_them_and_every_row_is_right() {
    let [pure, all_reduce, scatter] = [Op::PureMatmul, Op::MatmulAllReduce, Op::MatmulReduceScatter];
    let [gather, v2] = [Op::AllGatherMatmul, Op::AllGatherMatmulV2];
    for (flags, ops, fields) in [
        ("--gated --weight-layout kn", &[pure, gather, v2][..], json!({"gated": true})),
        ("--residual", &[pure, all_reduce, scatter], json!({"residual": true, "residual_dtype": "bf16"})),
        ("--norm", &[pure, all_reduce, scatter], json!({"norm": true, "norm_eps": 1e-6, "norm_offset": 0.0})),
        ("--counts 7,0,2", &[scatter, gather, v2], json!({"counts": [7, 0, 2]})),
        ("--input-dtype f32", &Op::FUSED, json!({"input_dtype": "f32"})),
        ("--output-dtype f32", &Op::FUSED, json!({"output_dtype": "f32"})),
        (
            "--gated --counts 0,9,0 --input-dtype f32",
            &[gather, v2],
            json!({"gated": true, "counts": [0, 9, 0], "input_dtype": "f32"}),
        ),
        (
            "--residual --residual-dtype f32 --output-dtype f32 --norm --norm-eps 0.5 --norm-offset -1 --counts 1,8,0",
            &[scatter],
            json!({"residual": true, "residual_dtype": "f32", "output_dtype": "f32", "norm": true, "norm_eps": 0.5,
                "norm_offset": -1.0, "counts": [1, 8, 0]}),
        ),
    ] {
        let usual = "bench --backend cpu --json --iters 2 --world-size 3 --shape 9x40x22";
        let rows = coc_with(&format!("{usual} {flags}")).expect(0, &[]).objects();
        assert_eq!(
            Vec::from_iter(rows.iter().map(|row| row["op"].as_str().unwrap().parse::<Op>().unwrap())),
            ops
        );
        let plain = json!({"wrong": 0, "flops": 2 * 9 * 40 * 22, "n": 22, "dtype": "bf16", "gated": false,
            "residual": false, "norm": false, "norm_eps": null, "norm_offset": null, "counts": null,
            "input_dtype": "bf16", "output_dtype": "bf16", "residual_dtype": null});
        for (key, usual) in plain.as_object().unwrap() {
            assert!(
                rows.iter().all(|row| row.get(key) == fields.get(key).or(Some(usual))),
                "{flags}: {key}: {rows:?}"
            );
        }
    }
}

#[test]
fn quantised_rows_are_right_and_say_their_format() {
    for (flags, fields) in [
        ("", json!({"weight_bytes": 2 * 300 * 22})),
        ("--quantize int8 --dtype f32 --weight-layout kn", json!({"quantize": "int8"})),
        (
            "--quantize int4 --zero-point --norm",
            json!({"quantize": "int4", "block": [1, 128], "zero_point": true}),
        ),
        (
            "--quantize fp8 --block 8,128 --input-quant fp8 --dtype f16 --output-dtype f32",
            json!({"quantize": "fp8", "block": [8, 128], "input_quant": "fp8"}),
        ),
        (
            "--quantize int8 --input-quant int8 --static-input --gated --counts 7,0,2",
            json!({"quantize": "int8", "input_quant": "int8", "static_input": true}),
        ),
        (
            "--quantize int4 --block 1,32 --input-quant int8 --dtype f32 --residual --shape 9x0x8,0x8x8,9x8x0",
            json!({"quantize": "int4", "block": [1, 32], "input_quant": "int8"}),
        ),
    ] {
        let usual = "bench --backend cpu --json --iters 1 --world-size 3 --shape 9x300x22";
        let rows = coc_with(&format!("{usual} {flags}")).expect(0, &[]).objects();
        assert!(rows.len() >= 2 && rows[0]["flops"] == 2 * 9 * 300 * 22);
        let plain = json!({"wrong": 0, "quantize": null, "block": null, "zero_point": false, "input_quant": null,
            "static_input": false});
        for key in [&plain, &fields].into_iter().flat_map(|object| object.as_object().unwrap().keys()) {
            let due = fields.get(key).or(plain.get(key));
            assert!(rows.iter().all(|row| row.get(key) == due), "{flags}: {key}: {rows:?}");
        }
    }
    let table = coc_with("bench --backend cpu --iters 1 --shape 2x8x8 --quantize int4 --input-quant int8");
    assert!(table.expect(0, &[]).stdout.contains("int4 weights in groups of 128 and dynamic int8 inputs"));
}

#[test]
fn keywords_serve_every_dtype_and_empty_shapes_and_the_table_names_them() {
    let flags = "--gated --residual --norm --dtype f16,bf16,f32 --shape 5x33x18,0x8x8,3x0x8,3x8x0";
    let printed = coc_with(&format!("bench --backend cpu --iters 2 {flags}")).expect(0, &[]).stdout;
    assert!(printed.contains("with gated, residual, norm (eps 1e-6, offset 0)"), "{printed}");
    assert_eq!(
        printed.lines().filter(|row| row.starts_with("pure_matmul") && row.ends_with(" 0")).count(),
        12
    );
}

#[test]
fn counts_give_the_default_shapes_their_rows() {
    let rows =
        coc_with("bench --backend cpu --json --iters 1 --op matmul_reduce_scatter --counts 0,1 --rotate 0");
    assert_eq!(
        Vec::from_iter(rows.expect(0, &[]).objects().iter().map(|row| row["m"].as_u64())),
        [Some(1); 2]
    );
}

#[test]
fn the_table_has_a_header_and_leaves_out_a_row_that_cannot_run() {
    let ended =
        coc_with("bench --backend cpu --iters 2 --shape 1x16x16").expect(0, &["left out", "reduce_scatter"]);
    let (header, rows): (Vec<_>, Vec<_>) = ended.stdout.lines().partition(|line| line.starts_with('#'));
    assert!(["busbw", "GFLOP/s", "speed-up", "#wrong"].iter().all(|word| header.concat().contains(word)));
    assert_eq!(rows.len(), 5);
    assert!(rows.iter().all(|row| row.ends_with(" 0")));
    let column =
        header[header.len() - 2][1..].split_whitespace().position(|name| name == "speed-up").unwrap();
    for row in rows {
        assert_eq!(row.split_whitespace().nth(column) == Some("-"), row.starts_with("pure_matmul"), "{row}");
    }
}

#[test]
fn weights_rotate_unless_they_are_tiny_or_the_flag_says_no() {
    let rows = |flags: &str| {
        let usual = "bench --backend cpu --json --iters 2 --op matmul_all_reduce";
        coc_with(&format!("{usual} {flags}")).expect(0, &[]).objects()
    };
    let number = |row: &Value, key: &str| row[key].as_u64().unwrap();
    for (flags, is_prepared) in
        [("", false), ("--prepare --weight-layout kn", true), ("--quantize int8", true)]
    {
        let rows = rows(&format!("--rotate 1 --shape 1x300x250,1x8x8 {flags}"));
        assert_eq!(
            number(&rows[0], "weight_copies"),
            (1_u64 << 20).div_ceil(number(&rows[0], "weight_bytes"))
        );
        assert_eq!(number(&rows[1], "weight_copies"), 1);
        assert!(rows[0]["prepared"] == is_prepared && rows[0]["spread"].as_f64() >= Some(0.0), "{rows:?}");
    }
    assert_eq!(number(&rows("--rotate 0 --shape 1x300x250")[0], "weight_copies"), 1);
    let by_default = &rows("--shape 1x300x250")[0];
    assert!(
        number(by_default, "weight_copies") * number(by_default, "weight_bytes") >= 64 << 20,
        "{by_default}"
    );
}

#[test]
fn plain_collectives_are_checked_and_timed() {
    for (flags, count) in [
        (
            "--op all_reduce,reduce_scatter,all_gather,all_gather_columns --shape 7x10,2x5x1,0x4 --dtype f16,f32",
            24,
        ),
        ("--op all_reduce,reduce_scatter --shape 7x10 --residual --norm --output-dtype f32", 2),
        ("--op all_gather,reduce_scatter --shape 7x10 --counts 5,0,2", 2),
    ] {
        let usual = "bench --backend cpu --json --iters 1 --world-size 3";
        let rows = coc_with(&format!("{usual} {flags}")).expect(0, &[]).objects();
        assert_eq!(rows.len(), count);
        for row in rows {
            assert!(["wrong", "flops", "k", "weight_copies"].iter().all(|key| row[key] == 0), "{row}");
            assert!(row["seconds"].as_f64() > Some(0.0) && row["gemm_seconds"].is_null(), "{row}");
        }
    }
}

#[test]
fn a_range_doubles_up_to_its_last_extent() {
    let rows = coc_with("bench --backend cpu --json --iters 1 --op pure_matmul --shape 1..5x8x3..6");
    let rows = rows.expect(0, &[]).objects();
    let shapes = Vec::from_iter(rows.iter().map(|row| format!("{}x{}", row["m"], row["n"])));
    assert_eq!(shapes, ["1x3", "2x3", "4x3", "5x3", "1x6", "2x6", "4x6", "5x6"]);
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
