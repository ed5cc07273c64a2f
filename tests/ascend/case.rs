//! One call on small integers, whose results are exact in f16.

use coc_ops::{Context, DType, Grid2d, Linear, Op, Result, Tensor, WeightLayout, f16, row_block};

use crate::harness::count;

pub const COMMUNICATING: [Op; 5] = [
    Op::MatmulAllReduce,
    Op::MatmulReduceScatter,
    Op::AllGatherMatmul,
    Op::AllGatherMatmulV2,
    Op::AllGatherMatmulReduceScatter,
];

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub op: Op,
    pub m: usize,
    pub k: usize,
    pub n: usize,
    pub layout: WeightLayout,
    pub bias: bool,
    pub uneven: bool,
    pub inner_dim_is_ag: bool,
}

pub struct Tensors {
    pub input: Tensor,
    pub weight: Tensor,
    pub bias: Tensor,
    pub output: Tensor,
    pub gathered: Tensor,
}

/// Mostly zeros, so that sums stay small however long they are.
fn x(rank: usize, row: usize, col: usize) -> i32 {
    if col < 8 || col.is_multiple_of(8192) { ((rank + 3 * row + 5 * col) % 5) as i32 - 2 } else { 0 }
}

fn w(rank: usize, k: usize, n: usize) -> i32 {
    ((2 * rank + k + 3 * n) % 7) as i32 - 3
}

fn b(rank: usize, n: usize) -> i32 {
    (10 * rank + n % 10) as i32
}

fn upload(ctx: &Context, shape: [usize; 2], value: impl Fn(usize, usize) -> f32) -> Tensor {
    let values =
        (0..shape[0] * shape[1]).map(|index| f16::from_f32(value(index / shape[1], index % shape[1])));
    ctx.tensor(&values.collect::<Vec<_>>(), &shape).unwrap()
}

impl Case {
    /// An ordinary shape for up to 16 ranks, whose extents all differ.
    pub fn new(op: Op) -> Self {
        Self {
            op,
            m: 48,
            k: 20,
            n: 9,
            layout: WeightLayout::Nk,
            bias: false,
            uneven: false,
            inner_dim_is_ag: true,
        }
    }

    /// A shape that lcoc runs on 2 and 4 ranks, where an all-reduce needs a long K.
    pub fn fusable(op: Op) -> Self {
        if op == Op::MatmulAllReduce { Self { m: 4, k: 8193, n: 3, ..Self::new(op) } } else { Self::new(op) }
    }

    /// Two ranks sum if the size is even; the rest gather.
    pub fn grid(&self, size: usize) -> Grid2d {
        let rs_dim = 2 - size % 2;
        Grid2d::new(size / rs_dim, rs_dim, self.inner_dim_is_ag)
    }

    /// The ranks whose inputs `rank` stacks, and those whose products it sums.
    fn groups(&self, rank: usize, size: usize) -> (Vec<usize>, Vec<usize>) {
        let (all, grid) = (Vec::from_iter(0..size), self.grid(size));
        let inner = if self.inner_dim_is_ag { grid.ag_dim() } else { grid.rs_dim() };
        let adjacent = (0..size).filter(|other| other / inner == rank / inner).collect();
        let apart = (0..size).filter(|other| other % inner == rank % inner).collect();
        match self.op {
            Op::PureMatmul => (vec![rank], vec![rank]),
            Op::MatmulAllReduce | Op::MatmulReduceScatter => (vec![rank], all),
            Op::AllGatherMatmul | Op::AllGatherMatmulV2 => (all, vec![rank]),
            _ if self.inner_dim_is_ag => (adjacent, apart),
            _ => (apart, adjacent),
        }
    }

    /// The owner and the local row of each of the M rows that `rank` multiplies.
    fn stacked_rows(&self, rank: usize, size: usize) -> Vec<(usize, usize)> {
        let gather = self.groups(rank, size).0;
        let block =
            |(index, &owner)| (0..row_block(self.m, gather.len(), index).len()).map(move |row| (owner, row));
        gather.iter().enumerate().flat_map(block).collect()
    }

    fn output_rows(&self, rank: usize, size: usize) -> std::ops::Range<usize> {
        let sum = self.groups(rank, size).1;
        let index = sum.iter().position(|&member| member == rank).unwrap();
        if self.op == Op::MatmulAllReduce { 0..self.m } else { row_block(self.m, sum.len(), index) }
    }

    pub fn tensors(&self, ctx: &Context) -> Tensors {
        let (rank, size, &Self { m, k, n, .. }) = (ctx.rank(), ctx.size(), self);
        let own_rows = self.stacked_rows(rank, size).iter().filter(|(owner, _)| *owner == rank).count();
        Tensors {
            input: upload(ctx, [own_rows, k], |row, col| x(rank, row, col) as f32),
            weight: match self.layout {
                WeightLayout::Kn => upload(ctx, [k, n], |k, n| w(rank, k, n) as f32),
                _ => upload(ctx, [n, k], |n, k| w(rank, k, n) as f32),
            },
            bias: upload(ctx, [1, n], |_, n| b(rank, n) as f32),
            output: upload(ctx, [self.output_rows(rank, size).len(), n], |_, _| f32::NAN),
            gathered: ctx.zeros(DType::F16, &[m, k]).unwrap(),
        }
    }

    pub fn linear<'a>(&self, weight: &'a Tensor, bias: &'a Tensor) -> Linear<'a> {
        let linear = Linear::new(weight, self.layout).uneven(self.uneven);
        if self.bias { linear.bias(bias) } else { linear }
    }

    pub fn reserve(&self, ctx: &Context) {
        let Tensors { weight, bias, .. } = Self { m: 0, ..*self }.tensors(ctx);
        match self.op.has_grid() {
            true => ctx.reserve_2d(self.grid(ctx.size()), &self.linear(&weight, &bias), self.m),
            false => ctx.reserve(self.op, &self.linear(&weight, &bias), self.m),
        }
        .unwrap();
    }

    pub fn call(&self, ctx: &Context, tensors: &mut Tensors) -> Result<()> {
        let Tensors { input, weight, bias, output, gathered } = tensors;
        let (input, linear) = (&*input, &self.linear(weight, bias));
        match self.op {
            Op::PureMatmul => ctx.pure_matmul(input, linear, output),
            Op::MatmulAllReduce => ctx.matmul_all_reduce(input, linear, output),
            Op::MatmulReduceScatter => ctx.matmul_reduce_scatter(input, linear, output),
            Op::AllGatherMatmul => ctx.all_gather_matmul(input, linear, output),
            Op::AllGatherMatmulV2 => ctx.all_gather_matmul_v2(input, linear, output, gathered),
            _ => ctx.all_gather_matmul_reduce_scatter(input, linear, output, self.grid(ctx.size())),
        }
    }

    pub fn check(&self, ctx: &Context, tensors: &Tensors) {
        let (rank, size) = (ctx.rank(), ctx.size());
        let download =
            |tensor| -> Vec<f32> { ctx.to_vec::<f16>(tensor).unwrap().into_iter().map(f32::from).collect() };
        let terms: Vec<_> =
            self.groups(rank, size).1.iter().map(|&peer| (peer, self.stacked_rows(peer, size))).collect();
        let element = |row: usize, n: usize| {
            let product = |(peer, rows): &(usize, Vec<(usize, usize)>)| -> i32 {
                (0..self.k).map(|k| x(rows[row].0, rows[row].1, k) * w(*peer, k, n)).sum()
            };
            (terms.iter().map(product).sum::<i32>() + if self.bias { b(rank, n) } else { 0 }) as f32
        };
        let rows = self.output_rows(rank, size);
        let expected: Vec<_> = rows.flat_map(|row| (0..self.n).map(move |n| element(row, n))).collect();
        assert_eq!(download(&tensors.output), expected, "{self:?}");
        if self.op == Op::AllGatherMatmulV2 {
            let row = |(owner, row)| (0..self.k).map(move |col| x(owner, row, col) as f32);
            let expected: Vec<_> = self.stacked_rows(rank, size).into_iter().flat_map(row).collect();
            assert_eq!(download(&tensors.gathered), expected, "{self:?}");
        }
    }

    /// Makes the call and checks its results and FLOPs. Returns whether lcoc ran it.
    pub fn runs_fused(&self, ctx: &Context) -> bool {
        let (mut tensors, kernels) = (self.tensors(ctx), count(c"lcoc kernels"));
        ctx.reset_flops();
        self.call(ctx, &mut tensors).unwrap();
        assert_eq!(ctx.flops().of(self.op), 2 * (self.m * self.k * self.n) as u64);
        self.check(ctx, &tensors);
        count(c"lcoc kernels") > kernels
    }
}
