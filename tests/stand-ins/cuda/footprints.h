// What a launch may read and write, by the type of its arguments. Races between streams are judged by this when the
// launch is queued, and the kernel is held to it when it runs. launch.h says what a footprint holds.
#pragma once

#include <vector>

#include "common/memory.h"
#include "language.h"
#include "launch.h"

namespace device {

#include "common.cu"

Pack<u32, 4> read_once(u64 address) { return read<Pack<u32, 4>>(address); }

#include "kernels.cu"
#include "peer.cu"
#include "quantised/conversions.cu"
#include "quantised/few_rows.cu"

using host::Footprint;
using stand_in::Region;

Region region_of(const Operand& operand, u64 rows, u64 cols, u64 offset = 0) {
    size_t size = operand.dtype == F32 ? 4 : 2;
    return {operand.address + offset * size, cols * size, rows, operand.pitch * size};
}

Footprint finishing(const Epilogue& epilogue, const Operand& out, u64 rows, u64 cols) {
    Region bias = region_of(epilogue.bias, epilogue.bias.address ? 1 : 0, cols + epilogue.up_offset);
    return {{bias}, {region_of(out, rows, cols)}};
}

Footprint footprint(const SumArguments& a) {
    Footprint all = finishing(a.epilogue, a.out, a.rows, a.cols);
    for (u64 part = 0; part < a.count; part++)
        all.reads.push_back(region_of(a.first, a.rows, a.cols + a.epilogue.up_offset, part * a.stride));
    if (a.residual.address) {
        all.reads.push_back(region_of(a.residual, a.rows, a.cols));
        all.writes.push_back(all.reads.back());
    }
    return all;
}

Footprint footprint(const NormArguments& n) {
    Footprint all = footprint(n.sum);
    all.reads.push_back(region_of(n.weight, 1, n.sum.cols));
    return all;
}

Footprint footprint(const CopyArguments& a) {
    return {{{a.from, a.row_bytes, a.rows, a.from_pitch_bytes}}, {{a.to, a.row_bytes, a.rows, a.to_pitch_bytes}}};
}

Footprint footprint(const SoftmaxArguments& a) {
    return {{region_of(a.scores, a.rows, a.cols)}, {region_of(a.out, a.rows, a.cols)}};
}

Footprint footprint(const MatmulArguments& p) {
    Footprint all = finishing(p.epilogue, p.out, p.rows, p.cols);
    u64 m = p.rows, n = p.cols + p.epilogue.up_offset;
    all.reads.push_back(p.a_transposed ? region_of(p.a, p.k, m) : region_of(p.a, m, p.k));
    all.reads.push_back(p.b_transposed ? region_of(p.b, n, p.k) : region_of(p.b, p.k, n));
    if (p.accumulate) all.reads.push_back(all.writes[0]);
    return all;
}

Footprint footprint(const SignalArguments& a) { return {{}, {{a.address, 4}}}; }

Footprint footprint(const PeerArguments& a) {
    Footprint all = a.norm.weight.address ? footprint(a.norm) : footprint(a.norm.sum);
    // The counters' accesses are plain, so a rank's launches must be in order.
    all.reads.push_back({a.arena, TEAM_LINES_AT});
    all.writes.push_back(all.reads.back());
    all.relaxed = {{a.arena + TEAM_LINES_AT, a.ranks * INBOX_BYTES - TEAM_LINES_AT}, {a.pulse, 4}, {a.gave_up, 4}};
    for (u64 peer = 0; peer < a.ranks - 1; peer++) all.relaxed.push_back({a.outboxes[peer], INBOX_BYTES});
    if (a.replay_word) all.relaxed.push_back({a.replay_word, 4});
    return all;
}

// An operand at address 0 is absent.
Region unless_absent(Region region) { return region.address ? region : Region{}; }

Footprint footprint(const WidenArguments& a) {
    return {{{a.weight.address, a.weight.bytes}}, {region_of(a.to, a.features, a.weight.k)}};
}

Footprint footprint(const RowsArguments& a) {
    Region rows{a.address, a.row_bytes, a.rows, a.pitch_bytes};
    Footprint all{{rows, unless_absent({a.given, 8})},
                  {unless_absent(region_of(a.floats, a.rows, a.k)),
                   {a.scales, u64(a.scale_count) * a.rows * 4},
                   unless_absent({a.terms, u64(a.rows) * 8})}};
    if (a.from.address) all.reads.push_back(region_of(a.from, a.rows, a.k)), all.writes.push_back(rows);
    return all;
}

Footprint footprint(const DequantiseArguments& a) {
    Footprint all = finishing(a.epilogue, a.out, a.rows, a.cols);
    all.reads.insert(all.reads.end(), {{a.product, a.rows * (a.cols + a.epilogue.up_offset) * 4},
                                       {a.weight.address, a.weight.bytes},
                                       unless_absent({a.row_scales, u64(a.rows) * 4}),
                                       unless_absent({a.row_terms, u64(a.rows) * 8})});
    return all;
}

Footprint footprint(const FewRowsArguments& a) {
    Footprint all = finishing(a.epilogue, a.out, a.rows, a.cols);
    u64 groups = a.row_scale_stride ? (a.weight.k + a.weight.group - 1) / a.weight.group : 1;
    all.reads.insert(all.reads.end(), {{a.weight.address, a.weight.bytes},
                                       region_of(a.input, a.rows, a.weight.k),
                                       unless_absent({a.row_scales, groups * a.rows * 4})});
    return all;
}

}  // namespace device
