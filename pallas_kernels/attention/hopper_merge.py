"""The merge inside the Hopper attention kernel, over a cluster's distributed shared memory.

Each block of a cluster attends to a part of one token's keys, and leaves its normalised result and log-sum-exp in its
own shared memory. Each then reads a share of the heads from all the blocks, and stores their mean, weighted as in
`merge`. The hardware runs a cluster's blocks at the same time, so they can safely wait for each other.
"""

import math

from pallas_kernels.attention.hopper_ptx import PANEL, Ref, registers, run

# A plain release would also wait for the thread's accesses to global memory.
_PUBLISH = """fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed.aligned;
    barrier.cluster.wait.aligned; fence.acquire.sync_restrict::shared::cluster.cluster;"""


def merge(panel: Ref, lse: Ref, out: Ref, *, parts: int) -> None:
    """Merges `panel` and the panel after it over a cluster of up to 16 blocks, into 256 channels of the heads in `out`.

    Both accumulate warpgroups of every block must call it. The others need not, since a cluster's barrier does not wait
    for threads that have exited. Threads take 16-byte chunks in the order in which they are stored, so eight
    neighbours have the same head.
    """
    heads = out.shape[0]
    per_block = 32 * math.ceil(heads / parts)
    rounds = math.ceil(per_block / 128)
    code = [
        f".reg .b32 rank, stop, chunk, head, r, x, at, high, total, sum<8>, o<4>, lse<{2 * rounds}>, offset<{rounds}>;",
        f".reg .b32 part<{4 * rounds * parts}>; .reg .pred p, is_own<{rounds}>; .reg .b64 to;",
        f"mov.u32 rank, %cluster_ctarank; mad.lo.u32 t, rank, {per_block}, t;",
        f"mad.lo.u32 stop, rank, {per_block}, {per_block}; min.u32 stop, stop, {32 * heads};",
        _PUBLISH,
    ]
    for i in range(rounds):
        code += _start_loads(i, parts)
    code.append("bar.warp.sync -1;")  # keeps all the loads in flight at once
    for i in range(rounds):
        code += _store_mean(i, parts)
    code.append("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;")  # all reads are over
    run(code, panel=[panel], lse=lse, result=out)


def _start_loads(i: int, parts: int) -> list[str]:
    """Returns PTX that loads the thread's chunk `i` from every block. Each block begins with its own, to spread reads.

    The head's eight threads share out the loads of its log-sum-exps.
    """
    code = [
        f"add.u32 chunk, t, {128 * i}; setp.lt.u32 is_own{i}, chunk, stop;",
        "bfe.u32 r, chunk, 3, 3; shr.u32 head, chunk, 8; mad.lo.u32 at, head, 2048, $panel;",
        "mad.lo.u32 head, head, 8, r;",
        "xor.b32 r, r, chunk; and.b32 r, r, 7; bfe.u32 x, chunk, 6, 2; mad.lo.u32 r, x, 8, r;",
        f"mad.lo.u32 offset{i}, head, 64, r; mad.lo.u32 head, head, 4, $lse;",
        f"shr.u32 x, x, 1; mad.lo.u32 at, x, {128 * PANEL}, at;",
        "and.b32 chunk, chunk, 127; mad.lo.u32 chunk, chunk, 16, at;",
        f"mov.b32 lse{2 * i}, 0xff800000; mov.b32 lse{2 * i + 1}, 0xff800000;",  # -inf
    ]
    for first in range(0, parts, 8):
        code.append(f"and.b32 x, t, 7; add.u32 x, x, {first}; setp.lt.and.u32 p, x, {parts}, is_own{i};")
        code.append(f"add.u32 x, x, rank; rem.u32 x, x, {parts}; mapa.shared::cluster.u32 at, head, x;")
        code.append(f"@p ld.shared::cluster.b32 lse{2 * i + first // 8}, [at];")
    for part in range(parts):
        code.append(f"add.u32 x, rank, {part}; rem.u32 x, x, {parts}; mapa.shared::cluster.u32 at, chunk, x;")
        code.append(f"@is_own{i} ld.shared::cluster.v4.b32 {registers('part', 4 * (i * parts + part))}, [at];")
    return code


def _store_mean(i: int, parts: int) -> list[str]:
    """Returns PTX that stores the weighted mean of the thread's chunk `i`."""
    lses = [f"lse{2 * i}", f"lse{2 * i + 1}"]
    code = [f"max.f32 high, {lses[0]}, {lses[1]}; max.f32 high, high, -1e30; mov.b32 total, 0;"]
    code += [f"shfl.sync.bfly.b32 x, high, {lanes}, 31, -1; max.f32 high, high, x;" for lanes in (1, 2, 4)]
    code += [f"sub.f32 {lse}, {lse}, high; ex2.approx.ftz.f32 {lse}, {lse};" for lse in lses]
    code += [f"mov.b32 sum{k}, 0;" for k in range(8)]
    for part in range(parts):
        # The mask 0x181f keeps the shuffle within eight lanes.
        code.append(f"shfl.sync.idx.b32 r, {lses[part // 8]}, {part % 8}, 0x181f, -1; add.f32 total, total, r;")
        for k in range(4):
            word = f"part{4 * (i * parts + part) + k}"
            code.append(f"shl.b32 x, {word}, 16; fma.rn.f32 sum{2 * k}, x, r, sum{2 * k};")
            code.append(f"and.b32 x, {word}, 0xffff0000; fma.rn.f32 sum{2 * k + 1}, x, r, sum{2 * k + 1};")
    # The largest part weighs 1, so a smaller total means that the token has no key.
    code.append("max.f32 total, total, 1.0; rcp.approx.ftz.f32 total, total;")
    code += [f"mul.f32 sum{k}, sum{k}, total;" for k in range(8)]
    code += [f"cvt.rn.bf16x2.f32 o{k}, sum{2 * k + 1}, sum{2 * k};" for k in range(4)]
    code.append(f"mad.wide.u32 to, offset{i}, 16, $result; @is_own{i} st.global.v4.b32 [to], {registers('o', 0)};")
    return code
