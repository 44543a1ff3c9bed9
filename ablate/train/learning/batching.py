"""Split a batch's rows across ranks and micro-batches."""

from collections.abc import Sequence

from ablate.train.distributed import World
from ablate.train.types import TokenIds


def micro_batches(
    prompts: Sequence[TokenIds], responses: Sequence[TokenIds], budget: int, world: World, *, packed: bool = False
) -> list[list[int]]:
    """Return this rank's rows, in micro-batches of at most `budget` tokens. A longer row gets its own micro-batch.

    FSDP needs the same number of passes on every rank, so a rank with less work also gets empty micro-batches.
    """
    lengths = [len(prompt) + len(response) for prompt, response in zip(prompts, responses, strict=True)]
    if packed:
        order = sorted(range(len(lengths)), key=lambda row: (prompts[row], responses[row]))
        by_rank = _by_prefix(order, lengths, budget, world.size)
    else:
        by_rank = _by_length(lengths, budget, world.size)
    rank_batches = by_rank[world.rank]
    return rank_batches + [[] for _ in range(max(1, *map(len, by_rank)) - len(rank_batches))]


def _by_length(lengths: list[int], budget: int, ranks: int) -> list[list[list[int]]]:
    """Batch rows of similar length together to minimise padding, which counts against the budget."""
    by_rank: list[list[list[int]]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        rank = loads.index(min(loads))
        batches = by_rank[rank]
        if not batches or (len(batches[-1]) + 1) * lengths[batches[-1][0]] > budget:
            batches.append([])
        batches[-1].append(row)
        loads[rank] += lengths[row]
    return by_rank


def _by_prefix(order: list[int], lengths: list[int], budget: int, ranks: int) -> list[list[list[int]]]:
    """Keep rows that are adjacent in `order` together, so that they can share a prefix."""
    by_rank: list[list[list[int]]] = [[] for _ in range(ranks)]
    total, assigned, used = sum(lengths), 0, 0
    for row in order:
        batches = by_rank[(2 * assigned + lengths[row]) * ranks // (2 * total)]
        if not batches or used + lengths[row] > budget:
            batches.append([])
            used = 0
        batches[-1].append(row)
        assigned, used = assigned + lengths[row], used + lengths[row]
    return by_rank
