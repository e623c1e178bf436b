"""Plans a placement from token counts. A layer takes as long as its slowest device."""

import numpy as np
from jaxtyping import Float, Int

from dsv4jax.parallel.placement import MAX_REPLICAS, Placement

# A decode step mostly reads weights: on an H100, one more FP4 expert costs as much as this many more rows.
ROWS_PER_READ = 75


def decode_cost(rates: Float[np.ndarray, "*places"], batch: int) -> Float[np.ndarray, "*places"]:
    """In reads of one expert, for a step of `batch` tokens that each come to a place at its rate."""
    return 1 - (1 - np.minimum(rates, 1)) ** batch + batch * rates / ROWS_PER_READ


def imbalance(placement: Placement, counts: Int[np.ndarray, "layers experts"], k: int, batch: int) -> np.ndarray:
    """For each layer, the busiest device's decode cost and its tokens, over those of a perfect split with no copies."""
    rates = _rates(counts, k)
    placed, devices = placement.spread(rates), placement.experts.shape[1]
    costs = decode_cost(placed, batch).sum(2).max(1) / decode_cost(rates, batch).sum(1)
    return devices * np.stack([costs, placed.sum(2).max(1) / k], 1)


def plan_placement(
    counts: Int[np.ndarray, "layers experts"], devices: int, places: int, k: int, batch: int
) -> Placement:
    """Levels the decode cost at `batch` tokens, and the tokens, which prefill and the exchange follow.

    A copy is one more expert to read in nearly every step, so a layer fills only as many spare places as pay.
    """
    spares, layers = devices * places - counts.shape[1], []
    for row, rates in zip(counts, _rates(counts, k), strict=True):
        tried = sorted({0, spares // 8, spares // 4, spares // 2, spares})
        options = [_arrange(rates, _copies(rates, extra, devices), devices, places, batch) for extra in tried]
        layers.append(min(options, key=lambda ids: imbalance(Placement(ids[None]), row[None], k, batch).sum()))
    return Placement(np.stack(layers), counts)


def _rates(counts: np.ndarray, k: int) -> np.ndarray:
    """The chance that a token picks each expert. One that was never picked may yet be."""
    return k * (counts + 0.5) / (counts + 0.5).sum(1, keepdims=True)


def _copies(rates: np.ndarray, extra: int, devices: int) -> np.ndarray:
    copies, most = np.ones(len(rates), int), min(devices, MAX_REPLICAS)
    for _ in range(min(extra, len(rates) * (most - 1))):
        copies[np.argmax(np.where(copies < most, rates / copies, -1))] += 1
    return copies


def _arrange(rates: np.ndarray, copies: np.ndarray, devices: int, places: int, batch: int) -> np.ndarray:
    """Deals the places out by size, then swaps pairs for as long as that lowers the sum of squared loads."""
    ids: np.ndarray = np.repeat(np.arange(len(rates)), copies)
    ids = ids[np.argsort(-(rates / copies)[ids], stable=True)]
    ids = np.pad(ids, (0, devices * places - len(ids)), constant_values=-1).reshape(places, devices)
    ids[1::2] = ids[1::2, ::-1]
    ids = ids.T.copy()
    sizes = np.stack([decode_cost(rates / copies, batch), rates / copies], 1)
    sizes = np.vstack([devices * sizes / (copies @ sizes), np.zeros(2)])  # the last row is an empty place's
    for _ in range(8 * devices):
        held = sizes[ids]
        loads = held.sum(1)
        worst = np.square(loads - 1).sum(1).argmax()
        moved = held[None] - held[worst][:, None, None]  # [its place, other device, other place, kind of load]
        change = (moved * (moved + loads[worst] - loads[:, None])).sum(-1)
        own, device, other = np.unravel_index(change.argmin(), change.shape)
        if change[own, device, other] > -1e-6:
            break
        ids[worst, own], ids[device, other] = ids[device, other], ids[worst, own]
    return ids
