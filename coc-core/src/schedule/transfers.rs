//! Gathers and scattered sums, from the vendor's collectives where those fit and from messages otherwise.

use std::ops::Range;

use super::builder::Builder;
use super::{Action, Region};
use crate::{Blocks, Collective, CollectiveKind, Group, Kernel, Message, NativeCollective, StreamRole, Sum};

/// The blocks that the vendor's collectives take on some group.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Native {
    None,
    Equal,
    Any,
}

impl Native {
    pub fn takes(self, blocks: Blocks) -> bool {
        self == Self::Any || (self == Self::Equal && blocks.are_equal())
    }
}

/// Equal parts whose sum is a result, one under the other in a buffer.
#[derive(Clone, Copy)]
pub(super) struct Parts {
    pub first: Region,
    pub count: usize,
    pub rows_apart: usize,
}

impl Parts {
    pub fn one(first: Region) -> Self {
        Self { first, count: 1, rows_apart: 0 }
    }

    /// The first `rows` of each of `count` equal pieces of `stack`.
    pub fn stacked(stack: Region, count: usize, rows: usize) -> Self {
        Self { first: stack.slice_rows(0..rows), count, rows_apart: stack.rows / count }
    }

    pub fn part(self, index: usize) -> Region {
        self.first.shifted(index * self.rows_apart)
    }

    pub fn slice_rows(self, rows: Range<usize>) -> Self {
        Self { first: self.first.slice_rows(rows), ..self }
    }
}

impl Builder<'_> {
    /// Queues `sum`, which names the first of `parts`, on all of them.
    pub fn sum(&mut self, stream: StreamRole, parts: Parts, sum: Sum<Region>) {
        let Parts { first, count, rows_apart } = parts;
        if count == 1 && sum.is_plain() {
            return self.copy(stream, first, sum.out);
        }
        self.kernel(stream, Kernel::Sum(Sum { count, stride: rows_apart * first.cols, ..sum }));
    }

    /// Sends and receives by position in `group`, leaving out what is empty.
    pub fn send_recv(
        &mut self,
        stream: StreamRole,
        group: Group,
        sends: impl IntoIterator<Item = (usize, Region)>,
        receives: impl IntoIterator<Item = (usize, Region)>,
    ) {
        let message = |(index, region): (usize, Region)| {
            (region.bytes() > 0).then(|| Message { peer: group.member(index), region })
        };
        if group.size > 1 {
            let (mut out, mut back) = (self.sink.message_list(), self.sink.message_list());
            out.extend(sends.into_iter().filter_map(message));
            back.extend(receives.into_iter().filter_map(message));
            self.sink.push(stream, Action::Collective(Collective::SendRecv { sends: out, receives: back }));
        }
    }

    /// Sends this rank's `block` to all members, and receives theirs.
    pub fn send_to_all(&mut self, stream: StreamRole, group: Group, block: impl Fn(usize) -> Region) {
        let own = block(group.index);
        let sends = group.others().map(|index| (index, own));
        self.send_recv(stream, group, sends, group.others().map(|index| (index, block(index))));
    }

    /// Fills the packed `all` with every member's row block. `own` may already lie in its place.
    pub fn gather_blocks(
        &mut self,
        stream: StreamRole,
        group: Group,
        native: Native,
        blocks: Blocks,
        own: Region,
        all: Region,
    ) {
        let block = |index| all.slice_rows(blocks.of(index));
        let place = block(group.index);
        if group.size == 1 || !native.takes(blocks) {
            self.copy(stream, own, place);
            return self.send_to_all(stream, group, block);
        }
        let send = if own.packed && own.dtype == all.dtype { own } else { place };
        self.copy(stream, own, send);
        self.native_on_blocks(stream, CollectiveKind::AllGather, group, blocks, send, all);
    }

    /// The vendor's gather or scatter between this rank's block, `own`, and `all` blocks, which may differ.
    pub fn native_on_blocks(
        &mut self,
        stream: StreamRole,
        kind: CollectiveKind,
        group: Group,
        blocks: Blocks,
        own: Region,
        all: Region,
    ) {
        if blocks.are_equal() {
            let (send, receive) = if kind == CollectiveKind::AllGather { (own, all) } else { (all, own) };
            self.native(stream, kind, group, send, receive);
        } else if all.bytes() > 0 {
            let block =
                |index| Message { peer: group.member(index), region: all.slice_rows(blocks.of(index)) };
            let mut list = self.sink.message_list();
            list.extend((0..group.size).map(block).filter(|block| block.region.rows > 0));
            self.sink.push(stream, Action::Collective(Collective::Uneven { kind, own, blocks: list }));
        }
    }

    /// As `gather_blocks`, for even blocks.
    pub fn gather(&mut self, stream: StreamRole, group: Group, native: Native, own: Region, all: Region) {
        self.gather_blocks(stream, group, native, group.even_blocks(all.rows), own, all);
    }

    /// Brings every member's part of this rank's even block of the packed `partial` into `stack`.
    pub fn collect_parts(
        &mut self,
        stream: StreamRole,
        group: Group,
        partial: Region,
        stack: Region,
    ) -> Parts {
        let blocks = group.even_blocks(partial.rows);
        self.exchange_parts(stream, group, |index| partial.slice_rows(blocks.of(index)), stack)
    }

    /// Sends each member its packed `block`, and brings every member's part for this rank into `stack`.
    pub fn exchange_parts(
        &mut self,
        stream: StreamRole,
        group: Group,
        block: impl Fn(usize) -> Region,
        stack: Region,
    ) -> Parts {
        let own = block(group.index);
        let parts = Parts::stacked(stack, group.size, own.rows);
        self.copy(stream, own, parts.part(group.index));
        let sends = group.others().map(|index| (index, block(index)));
        self.send_recv(stream, group, sends, group.others().map(|index| (index, parts.part(index))));
        parts
    }

    /// One of the vendor's collectives on packed regions, unless they are empty. Returns what it received.
    pub fn native(
        &mut self,
        stream: StreamRole,
        kind: CollectiveKind,
        group: Group,
        send: Region,
        receive: Region,
    ) -> Parts {
        if send.bytes() > 0 {
            self.sink.push(
                stream,
                Action::Collective(Collective::Native(NativeCollective { kind, group, send, receive })),
            );
        }
        Parts::one(receive)
    }
}
