"""Expert load balancing: plans a placement from token counts. A layer takes as long as its slowest device."""

import numpy as np
from jaxtyping import Float, Int

from dsv4jax.parallel.placement import MAX_REPLICAS, Placement

# A decode step mostly reads weights: on an H100, one more FP4 expert costs as much as this many more rows.
ROWS_PER_READ = 75
_SWAPS_PER_DEVICE = 8


def decode_cost(rates: Float[np.ndarray, "*slots"], batch: int) -> Float[np.ndarray, "*slots"]:
    """Returns each slot's expected cost in a decode step, in units of the time to read one expert's weights.

    Args:
        rates: The chance that a token comes to each slot.
        batch: The tokens in the step, over all devices.
    """
    chance_of_a_read = 1 - (1 - np.minimum(rates, 1)) ** batch
    return chance_of_a_read + batch * rates / ROWS_PER_READ


def imbalance(
    placement: Placement, counts: Int[np.ndarray, "layers experts"], k: int, batch: int
) -> Float[np.ndarray, "layers 2"]:
    """Returns, for each layer, the busiest device's decode cost and its tokens, relative to a perfect split.

    Args:
        placement: The placement to judge. The perfect split has no replicas.
        counts: The tokens that chose each expert.
        k: The experts that each token chooses.
        batch: The tokens in a decode step, over all devices.
    """
    devices = placement.experts.shape[1]
    expert_rates = _rates(counts, k)
    slot_rates = placement.spread(expert_rates)
    cost_share = decode_cost(slot_rates, batch).sum(2).max(1) / decode_cost(expert_rates, batch).sum(1)
    token_share = slot_rates.sum(2).max(1) / k
    return devices * np.stack([cost_share, token_share], axis=1)


def plan_placement(
    counts: Int[np.ndarray, "layers experts"], devices: int, expert_slots: int, k: int, batch: int
) -> Placement:
    """Plans a placement that levels both the decode cost and the tokens, which prefill and the exchange follow.

    A replica is one more expert to read in nearly every step, so a layer fills only as many spare slots as help it.

    Args:
        counts: The tokens that chose each expert.
        devices: How many devices hold experts.
        expert_slots: How many experts each device has room for.
        k: The experts that each token chooses.
        batch: The tokens in a decode step, over all devices.
    """
    spare_slots = devices * expert_slots - counts.shape[1]
    extra_replicas = sorted({0, spare_slots // 8, spare_slots // 4, spare_slots // 2, spare_slots})
    layers = []
    for layer_counts, rates in zip(counts, _rates(counts, k), strict=True):
        candidates = []
        scores = []
        for extra in extra_replicas:
            replicas = _replicate(rates, extra, devices)
            ids = _deal(rates, replicas, devices=devices, expert_slots=expert_slots)
            _level(ids, _expert_loads(rates, replicas, devices=devices, batch=batch))
            candidates.append(ids)
            scores.append(imbalance(Placement(ids[None]), layer_counts[None], k=k, batch=batch).sum())
        layers.append(candidates[np.argmin(scores)])
    return Placement(np.stack(layers), counts)


def _rates(counts: np.ndarray, k: int) -> np.ndarray:
    """Estimates the chance that a token picks each expert. One that has never been picked may yet be."""
    smoothed = counts + 0.5
    return k * smoothed / smoothed.sum(1, keepdims=True)


def _replicate(rates: np.ndarray, extra: int, devices: int) -> np.ndarray:
    """Returns each expert's number of replicas, giving each of `extra` in turn to the busiest."""
    replicas = np.ones(len(rates), int)
    limit = min(devices, MAX_REPLICAS)
    for _ in range(min(extra, len(rates) * (limit - 1))):
        busiest = np.argmax(np.where(replicas < limit, rates / replicas, -1))
        replicas[busiest] += 1
    return replicas


def _deal(rates: np.ndarray, replicas: np.ndarray, *, devices: int, expert_slots: int) -> np.ndarray:
    """Deals the replicas to the devices from the busiest down, reversing the direction in each round."""
    ids: np.ndarray = np.repeat(np.arange(len(rates)), replicas)
    ids = ids[np.argsort(-(rates / replicas)[ids], stable=True)]
    rounds = np.pad(ids, (0, devices * expert_slots - len(ids)), constant_values=-1).reshape(expert_slots, devices)
    rounds[1::2] = rounds[1::2, ::-1]
    return rounds.T.copy()


def _expert_loads(rates: np.ndarray, replicas: np.ndarray, *, devices: int, batch: int) -> np.ndarray:
    """Returns the decode cost and the tokens of one replica of each expert, scaled so that a device's mean is 1.

    A last row of zeros stands for an empty slot, whose id is -1.
    """
    loads = np.stack([decode_cost(rates / replicas, batch), rates / replicas], axis=1)
    return np.vstack([devices * loads / (replicas @ loads), np.zeros(2)])


def _level(ids: Int[np.ndarray, "devices expert_slots"], expert_loads: np.ndarray) -> None:
    """Swaps experts of the most uneven device with others, in place, while that lowers the sum of squared loads."""
    for _ in range(_SWAPS_PER_DEVICE * len(ids)):
        slot_loads = expert_loads[ids]
        device_loads = slot_loads.sum(1)
        worst = np.square(device_loads - 1).sum(1).argmax()
        gained = slot_loads[None] - slot_loads[worst][:, None, None]  # [own slot, other device, other slot, load]
        change = (gained * (gained + device_loads[worst] - device_loads[:, None])).sum(-1)
        own_slot, device, other_slot = np.unravel_index(change.argmin(), change.shape)
        if change[own_slot, device, other_slot] > -1e-6:
            break
        ids[worst, own_slot], ids[device, other_slot] = ids[device, other_slot], ids[worst, own_slot]
