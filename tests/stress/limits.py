"""A limit refuses what would pass it, and nothing else."""

import torch
from checks import check, meanwhile, raises

from torcharena import arena, release

KIB = 1 << 10


def hit_a_limit(random):
    limit = random.randrange(64, 1024) * KIB
    with arena(limit=limit) as block:
        half = torch.ones(limit // 8)
        with raises(torch.OutOfMemoryError):
            torch.cat([half, half])
        check(half.sum() == limit // 8, "a tensor from before a refusal")
    check(block.stats.peak_bytes <= limit, "the peak is within the limit")


def hit_a_limit_under_the_generators_lock(random):
    weights = torch.ones(1, 64 * KIB)

    def read_the_generator():
        for _ in range(200):
            torch.get_rng_state()

    with meanwhile(read_the_generator):
        for _ in range(random.randrange(1, 5)):
            with raises(torch.OutOfMemoryError), arena(limit=64 * KIB):
                torch.multinomial(weights, 4, replacement=True)


def stay_within_a_limit(random):
    size = random.randrange(1, 256) * KIB
    with arena(limit=size * 4):
        for _ in range(20):
            release(torch.ones(size))


ACTIONS = [hit_a_limit, hit_a_limit_under_the_generators_lock, stay_within_a_limit]
