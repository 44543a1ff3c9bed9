"""Deal a batch's rows out to ranks and micro-batches."""

from collections.abc import Sequence

from ablate.train.distributed import World
from ablate.train.types import TokenIds


def micro_batches(
    prompts: Sequence[TokenIds], responses: Sequence[TokenIds], budget: int, world: World, *, packed: bool = False
) -> list[list[int]]:
    """This rank's rows, in batches of at most `budget` tokens. A longer row goes alone.

    FSDP needs the same number of passes from every rank, so a rank with less to do also gets empty batches.
    """
    lengths = [len(prompt) + len(response) for prompt, response in zip(prompts, responses, strict=True)]
    if packed:
        order = sorted(range(len(lengths)), key=lambda row: (prompts[row], responses[row]))
        by_rank = _by_beginning(order, lengths, budget, world.size)
    else:
        by_rank = _by_length(lengths, budget, world.size)
    own = by_rank[world.rank]
    return own + [[] for _ in range(max(1, *map(len, by_rank)) - len(own))]


def _by_length(lengths: list[int], budget: int, ranks: int) -> list[list[list[int]]]:
    """Rows of like length need little padding, which counts against the budget."""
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


def _by_beginning(order: list[int], lengths: list[int], budget: int, ranks: int) -> list[list[list[int]]]:
    """Neighbours in `order` stay together, so that they can share their first tokens."""
    by_rank: list[list[list[int]]] = [[] for _ in range(ranks)]
    total, dealt, used = sum(lengths), 0, 0
    for row in order:
        batches = by_rank[(2 * dealt + lengths[row]) * ranks // (2 * total)]
        if not batches or used + lengths[row] > budget:
            batches.append([])
            used = 0
        batches[-1].append(row)
        dealt, used = dealt + lengths[row], used + lengths[row]
    return by_rank
