//! A schedule as text, a step to a line.

use std::fmt;

use super::{Action, Buffer, Region, Schedule};
use crate::{Collective, CollectiveKind, Kernel};

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:?}, {} bytes of workspace", self.strategy, self.workspace_bytes())?;
        self.steps.iter().try_for_each(|step| writeln!(f, "{:?}  {}", step.stream, step.action))
    }
}

fn name_of(kind: CollectiveKind) -> &'static str {
    match kind {
        CollectiveKind::AllGather => "all-gather",
        CollectiveKind::ReduceScatter => "reduce-scatter",
        CollectiveKind::AllReduce => "all-reduce",
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Kernel(Kernel::Gemm(matmul)) if matmul.batch.count > 1 => {
                write!(f, "matmul {} x {} -> {}", matmul.batch.count, matmul.a, matmul.out)
            }
            Self::Kernel(Kernel::Gemm(matmul)) => write!(f, "matmul {} -> {}", matmul.a, matmul.out),
            Self::Kernel(Kernel::QuantGemm(matmul)) => write!(f, "matmul {} -> {}", matmul.a, matmul.out),
            Self::Kernel(Kernel::Quantise(rows)) => write!(f, "quantise {} -> {}", rows.from, rows.to),
            Self::Kernel(Kernel::Sum(sum)) => write!(f, "sum {} x {} -> {}", sum.count, sum.first, sum.out),
            Self::Kernel(Kernel::Softmax(softmax)) => {
                write!(f, "softmax {} -> {}", softmax.scores, softmax.out)
            }
            Self::Kernel(Kernel::Copy { from, to }) => write!(f, "copy {from} -> {to}"),
            Self::Collective(Collective::Native(call)) => {
                write!(f, "{} {} -> {}", name_of(call.kind), call.send, call.receive)
            }
            Self::Collective(Collective::Uneven { kind, own, blocks }) => {
                write!(f, "uneven {}, own {own}", name_of(*kind))?;
                blocks.iter().try_for_each(|block| write!(f, ", {} of rank {}", block.region, block.peer))
            }
            Self::Collective(Collective::SendRecv { sends, receives }) => {
                f.write_str("send/recv")?;
                sends.iter().try_for_each(|send| write!(f, ", {} to rank {}", send.region, send.peer))?;
                receives
                    .iter()
                    .try_for_each(|receive| write!(f, ", {} from rank {}", receive.region, receive.peer))
            }
            Self::PeerSum(sum) => write!(f, "peer sum {} -> {}", sum.first, sum.out),
            Self::UserKernel { rows, region, .. } => {
                write!(f, "caller's kernel on rows {rows:?} in {region}")
            }
            Self::Record(event) => write!(f, "record event {event}"),
            Self::Wait(event) => write!(f, "wait for event {event}"),
        }
    }
}

impl fmt::Display for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some((fold, first)) = self.fold.zip(self.unfolded().next()) {
            return write!(f, "{} x {first} every {} rows", self.rows, fold.rows_apart);
        }
        match self.buffer {
            Buffer::Workspace { offset, .. } => write!(f, "Workspace+{offset}")?,
            Buffer::Window { offset, .. } => write!(f, "Window+{offset}")?,
            Buffer::Operand(role) => write!(f, "{role:?}")?,
        }
        let Self { first_row, rows, first_col, cols, .. } = *self;
        write!(f, "[{:?}, {:?}]", first_row..first_row + rows, first_col..first_col + cols)
    }
}
