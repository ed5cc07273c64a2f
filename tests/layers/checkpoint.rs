use std::fs;
use std::path::Path;

use coc_ops::layers::Placement::{Partial, Replicate, Shard};
use coc_ops::layers::{Checkpoint, JoinedTensor, Mesh};
use coc_ops::{Activation, DType, ErrorKind, Linear, bf16, f16, row_block};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use tempfile::tempdir;

use crate::array::Array;
use crate::ranks::{assert_fails, assert_refused, on_ranks};
use crate::sharded::own_part;

fn save(path: &Path, tensors: &[(&str, Dtype, &Array)]) {
    let encode = |dtype, value: f64| match dtype {
        Dtype::F16 => f16::from_f64(value).to_le_bytes().to_vec(),
        Dtype::BF16 => bf16::from_f64(value).to_le_bytes().to_vec(),
        _ => (value as f32).to_le_bytes().to_vec(),
    };
    let bytes =
        tensors.iter().map(|(_, dtype, array)| array.data.iter().flat_map(|&value| encode(*dtype, value)));
    let bytes: Vec<Vec<u8>> = bytes.map(Iterator::collect).collect();
    let views = tensors.iter().zip(&bytes).map(|((name, dtype, array), bytes)| {
        (*name, TensorView::new(*dtype, array.shape.clone(), bytes).unwrap())
    });
    fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
}

#[test]
fn any_part_loads_in_any_dtype() {
    let folder = tempdir().unwrap();
    let whole = Array::from_fn(&[4, 5, 6], |at| at as f64 * 1.003);
    let stored = [("f16", Dtype::F16, &whole), ("bf16", Dtype::BF16, &whole), ("f32", Dtype::F32, &whole)];
    save(&folder.path().join("any.safetensors"), &stored);
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    assert_eq!(Vec::from_iter(checkpoint.names()), ["bf16", "f16", "f32"]);
    on_ranks(1, |ctx| {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let [from, to] = [(); 2].map(|()| *rng.choice(DType::FLOATS).unwrap());
            let (mut part, mut expected) = (checkpoint.tensor(from.name()).unwrap(), whole.rounded(from));
            assert_eq!(part.dtype(), Some(from));
            for _ in 0..rng.usize(..4) {
                let dim = rng.usize(..3);
                let start = rng.usize(..=expected.shape[dim] / 2);
                let range = start..rng.usize(start..=expected.shape[dim]);
                (part, expected) = (part.narrow(dim, range.clone()).unwrap(), expected.narrow(dim, range));
            }
            let loaded = part.load(&ctx, to).unwrap();
            assert_eq!((loaded.shape(), loaded.dtype()), (&expected.shape[..], to));
            expected.assert_is(&ctx, &loaded, "the part");
        }
    });
}

#[test]
fn an_index_joins_several_files_and_parts_load_into_one_tensor() {
    let folder = tempdir().unwrap();
    let (q, k) = (Array::integers(1, &[300, 400], -99..99), Array::integers(2, &[2, 400], -99..99));
    save(&folder.path().join("model-1.safetensors"), &[("q", Dtype::BF16, &q)]);
    save(&folder.path().join("model-2.safetensors"), &[("k", Dtype::F32, &k)]);
    let index = folder.path().join("model.safetensors.index.json");
    fs::write(&index, r#"{"weight_map": {"q": "model-1.safetensors", "k": "model-2.safetensors"}}"#).unwrap();
    for path in [folder.path(), &index] {
        let checkpoint = Checkpoint::open(path).unwrap();
        on_ranks(1, |ctx| {
            let mut fused = ctx.zeros(DType::F16, &[301, 400]).unwrap();
            checkpoint
                .tensor("q")
                .unwrap()
                .load_into(&ctx, fused.view_mut().slice_rows(0..300).unwrap())
                .unwrap();
            let part = checkpoint.tensor("k").unwrap().narrow(0, 1..2).unwrap();
            part.load_into(&ctx, fused.view_mut().slice_rows(300..301).unwrap()).unwrap();
            let expected = Array { shape: vec![301, 400], data: [&q.data, &k.data[400..]].concat() };
            expected.assert_is(&ctx, &fused, "the fused weight");
        });
    }
}

#[test]
fn parts_of_any_dtypes_and_files_join_in_any_dimension() {
    let (folder, mut rng) = (tempdir().unwrap(), fastrand::Rng::with_seed(2));
    let shapes: [&[usize]; 4] = [&[9], &[5, 7], &[4, 5, 6], &[3, 30_001]];
    let stored = [Dtype::F16, Dtype::BF16, Dtype::F32];
    let wholes = [0, 1, 2].map(|seed| shapes.map(|shape| Array::integers(seed, shape, -99..99)));
    let name = |file: usize, shape: usize| format!("{file}.{shape}");
    for (file, arrays) in wholes.iter().enumerate() {
        let names = [0, 1, 2, 3].map(|shape| name(file, shape));
        let tensors = [0, 1, 2, 3].map(|shape| (&*names[shape], stored[file], &arrays[shape]));
        save(&folder.path().join(format!("{file}.safetensors")), &tensors);
    }
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let mut range_of = |extent: usize, whole: bool| {
        let start = rng.usize(..=extent / 2);
        if whole { 0..extent } else { start..rng.usize(start..=extent) }
    };
    // The last shape is taken whole, so that a read ends in the middle of a row.
    let mut joins = Vec::new();
    for round in 0..122 {
        let shape = if round < 120 { round % 3 } else { 3 };
        let dim = (round / 3 + round / 121) % shapes[shape].len();
        let shared: Vec<_> = shapes[shape].iter().map(|&extent| range_of(extent, shape == 3)).collect();
        let parts = (0..=1 + round % 4).map(|index| {
            let (file, mut ranges) = ((round / 7 + index) % 3, shared.clone());
            ranges[dim] = range_of(shapes[shape][dim], shape == 3);
            let whole = (checkpoint.tensor(&name(file, shape)).unwrap(), wholes[file][shape].clone());
            ranges.into_iter().enumerate().fold(whole, |(part, array), (dim, range)| {
                (part.narrow(dim, range.clone()).unwrap(), array.narrow(dim, range))
            })
        });
        let (parts, arrays): (Vec<_>, Vec<_>) = parts.unzip();
        joins.push((JoinedTensor::new(dim, parts).unwrap(), dim, arrays));
    }
    on_ranks(1, |ctx| {
        for ((joined, dim, arrays), &dtype) in
            joins.iter().zip(DType::FLOATS.iter().flat_map(|it| [it; 5]).cycle())
        {
            let loaded = joined.load(&ctx, dtype).unwrap();
            assert_eq!((loaded.shape(), loaded.dtype()), (joined.shape(), dtype));
            let (loaded, mut start) = (Array::download(&ctx, &loaded).reshape(joined.shape()), 0);
            for array in arrays {
                let own = loaded.narrow(*dim, start..start + array.shape[*dim]);
                assert_eq!((&own.shape, &own.data), (&array.shape, &array.data), "{joined:?}");
                start += array.shape[*dim];
            }
            assert_eq!(start, joined.shape()[*dim]);
        }
    });
}

#[test]
fn a_rank_holds_whole_pairs_of_a_fused_gate_and_up() {
    // The sums of silu(gate) * up.
    for (gates_and_ups, expected) in
        [(&[1.0, 2.0, 3.0, 4.0][..], 9.2396), (&[1.0, 2.0, -1.0, 3.0, 4.0, 5.0], 7.8948)]
    {
        let (folder, features) = (tempdir().unwrap(), gates_and_ups.len() / 2);
        let nk = Array { shape: vec![2 * features, 1], data: gates_and_ups.to_vec() };
        save(
            &folder.path().join("model.safetensors"),
            &[("nk", Dtype::F32, &nk), ("kn", Dtype::F32, &nk.transposed())],
        );
        let checkpoint = Checkpoint::open(folder.path()).unwrap();
        on_ranks(2, |ctx| {
            let (own, dtype) = (row_block(features, 2, ctx.rank()), DType::F16);
            let ones = |cols| Array::from_fn(&[1, cols], |_| 1.0).upload(&ctx, dtype);
            for (dim, layout) in ["nk", "kn"].into_iter().enumerate() {
                let half = |start: usize| {
                    checkpoint
                        .tensor(layout)
                        .unwrap()
                        .narrow(dim, start + own.start..start + own.end)
                        .unwrap()
                };
                let weight =
                    JoinedTensor::new(dim, [half(0), half(features)]).unwrap().load(&ctx, dtype).unwrap();
                let gate_up =
                    Linear::new(&weight, layout.parse().unwrap()).activation(Activation::Silu).gated(true);
                let [mut inner, mut output] =
                    [own.len(), 1].map(|cols| ctx.zeros(dtype, &[1, cols]).unwrap());
                ctx.pure_matmul(&ones(1), &gate_up, &mut inner).unwrap();
                ctx.matmul_all_reduce(&inner, &Linear::nk(&ones(own.len())).uneven(true), &mut output)
                    .unwrap();
                let sum = Array::download(&ctx, &output).data[0];
                assert!((sum - expected).abs() < 0.01, "{layout}: {sum}, not {expected}");
            }
        });
    }
}

#[test]
fn bad_joins_name_the_tensors_and_write_nothing() {
    let folder = tempdir().unwrap();
    let (small, large) = (Array::integers(1, &[2, 3], 1..9), Array::from_fn(&[1, 3], |_| 70000.0));
    let (narrow, bias) = (small.narrow(1, 0..2), small.reshape(&[6]));
    let floats = [("q", &small), ("k", &narrow), ("v", &large), ("bias", &bias)];
    let tensors = floats.map(|(name, array)| (name, Dtype::F32, array));
    save(&folder.path().join("model.safetensors"), &[&tensors[..], &[("ids", Dtype::I32, &large)]].concat());
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let join = |dim, names: &[&str]| {
        JoinedTensor::new(dim, names.iter().map(|name| checkpoint.tensor(name).unwrap()))
    };
    assert_refused(
        join(0, &["q", "v", "k"]),
        r#""q" (F32 [2, 3]) and "k" (F32 [2, 2]) cannot be joined in dimension 0"#,
    );
    assert_refused(join(0, &["bias", "q"]), r#""bias" (F32 [6]) and "q""#);
    assert_refused(join(1, &["bias", "bias"]), r#""bias" (F32 [6]) has no dimension 1"#);
    assert_refused(join(0, &[]), "no parts");
    on_ranks(1, |ctx| {
        let mut target = ctx.zeros(DType::F16, &[3, 3]).unwrap();
        let mut load = |names: &[&str]| join(0, names).unwrap().load_into(&ctx, &mut target);
        assert_refused(load(&["q", "v"]), r#"loading "v" (F32 [1, 3]): the value 70000 is too large"#);
        assert_refused(load(&["q", "q"]), r#""q" (F32 [2, 3])] joined in dimension 0: the target is"#);
        assert_fails(load(&["q", "ids"]), ErrorKind::Unsupported, r#""ids" (I32"#);
        Array::from_fn(&[3, 3], |_| 0.0).assert_is(&ctx, &target, "the target");
    });
}

#[test]
fn a_rank_loads_its_shard_by_placement() {
    let folder = tempdir().unwrap();
    let whole = Array::integers(1, &[5, 21], -99..99);
    save(&folder.path().join("model.safetensors"), &[("w", Dtype::BF16, &whole)]);
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let stored = checkpoint.tensor("w").unwrap();
    assert_refused(stored.clone().reshape(&[5, 20]), "cannot take the shape");
    assert_refused(stored.clone().narrow(0, 0..1).unwrap().reshape(&[21]), "cannot take the shape");
    let stored = stored.reshape(&[5, 3, 7]).unwrap().narrow(1, 1..3).unwrap();
    let whole = whole.reshape(&[5, 3, 7]).narrow(1, 1..3);
    on_ranks(4, |ctx| {
        let mesh = Mesh::new(&ctx, &[("a", 2), ("b", 2)]).unwrap();
        for placements in
            [[Shard(0), Shard(2)], [Shard(2), Shard(2)], [Replicate, Shard(1)], [Partial, Shard(0)]]
        {
            let loaded = stored.load_sharded(&mesh, DType::F16, &placements).unwrap();
            assert_eq!((loaded.shape(), loaded.placements()), (&whole.shape[..], &placements[..]));
            let holds = placements[0] != Partial || mesh.coordinate()[0] == 0;
            let expected = own_part(&mesh, &whole, &placements).map(|value| if holds { value } else { 0.0 });
            expected.assert_is(&ctx, loaded.local(), "the shard");
        }
    });
}

#[test]
fn bad_requests_name_the_tensor_and_write_nothing() {
    let folder = tempdir().unwrap();
    let weight = Array::from_fn(&[2, 2], |at| [1.0, f64::INFINITY, 3.0, 70000.0][at]);
    save(
        &folder.path().join("model.safetensors"),
        &[("a.w", Dtype::F32, &weight), ("ids", Dtype::I32, &weight)],
    );
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let tensor = |name| checkpoint.tensor(name).unwrap();
    assert_refused(checkpoint.tensor("model.a.w"), r#"no tensor "model.a.w"; it has "a.w""#);
    assert_refused(tensor("a.w").narrow(1, 1..3), r#""a.w" (F32 [2, 2]) has no range 1..3 in dimension 1"#);
    assert_refused(tensor("a.w").narrow(2, 0..0), "in dimension 2");
    on_ranks(1, |ctx| {
        let mut target = ctx.zeros(DType::F16, &[2, 2]).unwrap();
        assert_refused(tensor("a.w").load_into(&ctx, &mut target), "70000 is too large for f16");
        assert_refused(tensor("a.w").narrow(0, 0..1).unwrap().load_into(&ctx, &mut target), "not [1, 2]");
        assert_fails(tensor("ids").load_into(&ctx, &mut target), ErrorKind::Unsupported, "I32");
        assert_fails(tensor("ids").load(&ctx, DType::F32), ErrorKind::Unsupported, "only F16, BF16 and F32");
        weight.map(|_| 0.0).assert_is(&ctx, &target, "the target");
        let first_row = tensor("a.w").narrow(0, 0..1).unwrap().load(&ctx, DType::F16).unwrap();
        assert_eq!(Array::download(&ctx, &first_row).data, [1.0, f64::INFINITY]);
    });
}

#[test]
fn damaged_files_are_named_with_their_fault() {
    let folder = tempdir().unwrap();
    let (path, index) = (folder.path().join("a.safetensors"), folder.path().join("index.json"));
    let open = |path: &Path, words| assert_fails(Checkpoint::open(path), ErrorKind::Io, words);
    open(&path, "a.safetensors");
    open(folder.path(), "has no .safetensors file");
    save(&path, &[("w", Dtype::F32, &Array::integers(1, &[2, 3], 0..9))]);
    let good = fs::read(&path).unwrap();

    for (text, words) in [
        ("{", "not JSON"),
        ("[]", "no \"weight_map\""),
        (r#"{"weight_map": {"w": "gone.safetensors"}}"#, "gone.safetensors"),
        (r#"{"weight_map": {"w": "../a.safetensors"}}"#, "no file in the index's folder"),
        (r#"{"weight_map": {"v": "a.safetensors"}}"#, "lacks the tensor \"v\""),
    ] {
        fs::write(&index, text).unwrap();
        open(&index, words);
    }
    fs::write(folder.path().join("b.safetensors"), &good).unwrap();
    open(folder.path(), "\"w\" is also in");

    let shape = good.windows(5).position(|bytes| bytes == b"[2,3]").unwrap();
    for (bytes, words) in [
        ([&good[..shape], b"[3,3]", &good[shape + 5..]].concat(), "header is damaged"),
        ([&good[..], &[0]].concat(), "too long"),
        ([&[0xff; 8], &good[8..]].concat(), "claims a header of"),
        (b"version 1\noid sha256:0\n".to_vec(), "Git LFS pointer"),
    ] {
        fs::write(&path, bytes).unwrap();
        open(&path, words);
    }
    for length in 0..good.len() {
        fs::write(&path, &good[..length]).unwrap();
        open(&path, if length < 8 { "hold no safetensors header" } else { "truncated" });
    }

    fs::write(&path, &good).unwrap();
    let opened = Checkpoint::open(&path).unwrap();
    fs::write(&path, &good[..good.len() - 1]).unwrap();
    on_ranks(1, |ctx| {
        assert_fails(opened.tensor("w").unwrap().load(&ctx, DType::F32), ErrorKind::Io, "a.safetensors")
    });
}
