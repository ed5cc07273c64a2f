//! The operations, as values.

crate::named_enum! {
    /// A call on a context.
    pub enum Op ("op") {
        /// The local product, with no communication.
        PureMatmul = "pure_matmul",
        /// The sum of all ranks' products.
        MatmulAllReduce = "matmul_all_reduce",
        /// This rank's row block of the sum of all ranks' products.
        MatmulReduceScatter = "matmul_reduce_scatter",
        /// The product of all ranks' stacked inputs.
        AllGatherMatmul = "all_gather_matmul",
        /// The same, with the stacked inputs as a second output.
        AllGatherMatmulV2 = "all_gather_matmul_v2",
        /// A gather along one axis of a grid, the product, and a scattered sum along the other.
        AllGatherMatmulReduceScatter = "all_gather_matmul_reduce_scatter",
        /// The sum of all ranks' inputs.
        AllReduce = "all_reduce",
        /// All ranks' inputs, stacked.
        AllGather = "all_gather",
        /// All ranks' inputs, side by side.
        AllGatherColumns = "all_gather_columns",
        /// This rank's row block of the sum of all ranks' inputs.
        ReduceScatter = "reduce_scatter",
        /// A gather that hands the rows to the caller's kernel as they arrive.
        AllGatherWith = "all_gather_with",
        /// A scattered sum that asks the caller's kernel for the rows as they are due.
        ReduceScatterWith = "reduce_scatter_with",
        /// A sum on all ranks that asks the caller's kernel for the rows as they are due.
        AllReduceWith = "all_reduce_with",
        /// A wait for all ranks.
        Barrier = "barrier",
        /// An exchange of host bytes.
        AllGatherBytes = "all_gather_bytes",
        /// The making of a smaller domain.
        Split = "split",
        /// The start of a layer's call, where ranks compare what no op's operands show.
        Layer = "layer",
    }
}

/// What an op is: a gather, local work and a sum across ranks, in that order. Each may be absent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    /// How the ranks' inputs are joined.
    pub gather: Option<Gather>,
    /// What each rank computes.
    pub local: Local,
    /// How the ranks' results are added.
    pub reduce: Option<Reduce>,
    /// Whether the gathered input is an output too.
    pub keeps_gathered: bool,
}

/// What each rank brings a block of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Gather {
    Rows,
    Columns,
}

/// What a rank computes between the collectives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Local {
    Nothing,
    Gemm,
    UserKernel,
}

/// The collective that adds across ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Reduce {
    AllReduce,
    ReduceScatter,
}

/// For the crates of this workspace; not part of the stable interface.
#[doc(hidden)]
impl Op {
    /// The six operations that hold a matmul.
    pub const FUSED: [Self; 6] = [
        Self::PureMatmul,
        Self::MatmulAllReduce,
        Self::MatmulReduceScatter,
        Self::AllGatherMatmul,
        Self::AllGatherMatmulV2,
        Self::AllGatherMatmulReduceScatter,
    ];

    /// The one table of what each op is. Validation, schedules and backends ask this, not the op's name.
    pub const fn pattern(self) -> Pattern {
        use Local::{Gemm, Nothing, UserKernel};
        let (rows, all, scatter) = (Some(Gather::Rows), Some(Reduce::AllReduce), Some(Reduce::ReduceScatter));
        let (gather, local, reduce) = match self {
            Self::PureMatmul => (None, Gemm, None),
            Self::MatmulAllReduce => (None, Gemm, all),
            Self::MatmulReduceScatter => (None, Gemm, scatter),
            Self::AllGatherMatmul | Self::AllGatherMatmulV2 => (rows, Gemm, None),
            Self::AllGatherMatmulReduceScatter => (rows, Gemm, scatter),
            Self::AllReduce => (None, Nothing, all),
            Self::AllGather => (rows, Nothing, None),
            Self::AllGatherColumns => (Some(Gather::Columns), Nothing, None),
            Self::ReduceScatter => (None, Nothing, scatter),
            Self::AllGatherWith => (rows, UserKernel, None),
            Self::ReduceScatterWith => (None, UserKernel, scatter),
            Self::AllReduceWith => (None, UserKernel, all),
            Self::Barrier | Self::AllGatherBytes | Self::Split | Self::Layer => (None, Nothing, None),
        };
        Pattern { gather, local, reduce, keeps_gathered: matches!(self, Self::AllGatherMatmulV2) }
    }

    /// Whether each rank brings only a block of the rows.
    pub fn gathers_rows(self) -> bool {
        self.pattern().gather == Some(Gather::Rows)
    }

    /// Whether each rank keeps only a block of the rows.
    pub fn scatters_rows(self) -> bool {
        self.pattern().reduce == Some(Reduce::ReduceScatter)
    }

    /// Whether it adds across ranks.
    pub fn sums(self) -> bool {
        self.pattern().reduce.is_some()
    }

    /// Whether it sums what the caller's kernel writes.
    pub fn kernel_writes_partials(self) -> bool {
        self.pattern().local == Local::UserKernel && self.sums()
    }

    /// Whether it is one of [`Op::FUSED`].
    pub fn has_matmul(self) -> bool {
        self.pattern().local == Local::Gemm
    }

    /// Whether it gathers along one axis of a grid and sums along the other.
    pub fn has_grid(self) -> bool {
        self.gathers_rows() && self.sums()
    }

    /// Whether it is a gather or a scatter along one axis, whose blocks the caller may choose.
    pub fn takes_counts(self) -> bool {
        self.pattern().gather.is_some() != self.scatters_rows()
    }

    /// Whether a rank has whole sums over K for its own features, which a gate needs.
    pub fn takes_gate(self) -> bool {
        self.has_matmul() && !self.sums()
    }

    /// Whether it has operands. The other ops run on the host.
    pub fn takes_tensors(self) -> bool {
        self.has_matmul() || self.sums() || self.pattern().gather.is_some()
    }

    /// Whether a rank can make it without its peers.
    pub fn is_local(self) -> bool {
        self.has_matmul() && !self.sums() && self.pattern().gather.is_none()
    }
}

crate::named_enum! {
    /// How partial results are added across ranks. The CPU backend is exact in both modes.
    #[derive(Default)]
    pub enum Reduction ("reduction") {
        /// In the vendor's order. Partials may be rounded to the tensors' dtype.
        #[default]
        Fast = "fast",
        /// f32 partials, added in rank order and rounded once.
        Exact = "exact",
    }
}
