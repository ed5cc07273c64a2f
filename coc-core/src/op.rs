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

    /// Whether each rank brings only a block of the rows.
    pub fn gathers_rows(self) -> bool {
        matches!(
            self,
            Self::AllGatherMatmul
                | Self::AllGatherMatmulV2
                | Self::AllGatherMatmulReduceScatter
                | Self::AllGather
                | Self::AllGatherWith
        )
    }

    /// Whether each rank keeps only a block of the rows.
    pub fn scatters_rows(self) -> bool {
        matches!(
            self,
            Self::MatmulReduceScatter
                | Self::AllGatherMatmulReduceScatter
                | Self::ReduceScatter
                | Self::ReduceScatterWith
        )
    }

    /// Whether it adds across ranks.
    pub fn sums(self) -> bool {
        self.scatters_rows() || matches!(self, Self::MatmulAllReduce | Self::AllReduce)
    }

    /// Whether it is one of [`Op::FUSED`].
    pub fn has_matmul(self) -> bool {
        Self::FUSED.contains(&self)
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
