"""Distances, groups and placements by their definitions, with nothing shared with the product.

A network is {host: (its switches, from the top)}.
"""

import functools
import itertools
import math
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

Network = Mapping[str, tuple[str, ...]]
Hosts = Sequence[str]


def links(network: Network, host: str) -> set[tuple[str, ...]]:
    path = (*network[host], host)
    return {path[: depth + 1] for depth in range(len(path))}


def distance(network: Network, a: str, b: str) -> int:
    return len(links(network, a) ^ links(network, b))


def chain_cost(network: Network, hosts: Hosts) -> int:
    return sum(distance(network, a, b) for a, b in itertools.pairwise(hosts))


def ring_cost(network: Network, hosts: Hosts) -> int:
    return chain_cost(network, [*hosts, hosts[0]])


def rings_cost(network: Network, hosts: Hosts, size: int) -> int:
    return sum(ring_cost(network, hosts[at : at + size]) for at in range(0, len(hosts), size))


def best_ring(network: Network, hosts: Hosts) -> int:
    """Tries every order."""
    apart = functools.cache(functools.partial(distance, network))
    tours = ((hosts[0], *rest, hosts[0]) for rest in itertools.permutations(hosts[1:]))
    return min(sum(itertools.starmap(apart, itertools.pairwise(tour))) for tour in tours)


def subtree_bound(network: Network, hosts: Hosts) -> int:
    users = Counter(link for host in hosts for link in links(network, host))
    return 2 * sum(count < len(hosts) for count in users.values())


def brute_force(network: Network, size: int, rings: int, *, every_order: bool = True) -> float:
    """Tries every choice of rings. Hosts under one switch are alike, which saves repeats."""
    leaves = sorted(Counter(network.values()).items())
    one_ring = best_ring if every_order else subtree_bound

    def shares(left: tuple[int, ...], wanted: int) -> Iterator[tuple[int, ...]]:
        if not left:
            yield from [()] * (wanted == 0)
            return
        for taken in range(min(left[0], wanted) + 1):
            yield from ((taken, *rest) for rest in shares(left[1:], wanted - taken))

    @functools.cache
    def cost(share: tuple[int, ...]) -> int:
        paths = [path for (path, _), count in zip(leaves, share, strict=True) for _ in range(count)]
        ring = {str(number): path for number, path in enumerate(paths)}
        return one_ring(ring, list(ring))

    @functools.cache
    def best(left: tuple[int, ...], wanted: int) -> float:
        if wanted == 0:
            return 0
        return min(
            cost(share) + best(tuple(a - b for a, b in zip(left, share, strict=True)), wanted - 1)
            for share in shares(left, size)
        )

    return best(tuple(count for _, count in leaves), rings)


def peer_order(network: Network, ties: random.Random, *, count_switches: bool = False) -> list[str]:
    """dlcalc's rule: depth first, largest subtree first, with ties broken by chance."""
    sizes = Counter(link for host in network for link in links(network, host))
    if count_switches:
        sizes = Counter(link[: depth + 1] for link in sizes for depth in range(len(link)))
    rank = {link: (-sizes[link], ties.random()) for link in sorted(sizes)}
    return sorted(network, key=lambda host: [rank[link] for link in sorted(links(network, host))])


def host_groups(degrees: Mapping[str, int], axis: str, per_host: int) -> set[tuple[int, ...]]:
    """The distinct groups of one axis, as host numbers. `degrees` has the fastest axis first."""
    grid = np.arange(math.prod(degrees.values())).reshape(list(degrees.values()), order="F")
    rows = np.moveaxis(grid, list(degrees).index(axis), -1).reshape(-1, degrees[axis])
    return {tuple(np.unique(row // per_host).tolist()) for row in rows}


def random_network(rng: random.Random, hosts: int, switches: int) -> Network:
    """Any shape: uneven depth, and hosts beside switches."""
    paths: list[tuple[str, ...]] = [("s0",)]
    for number in range(1, switches):
        paths.append((*rng.choice(paths), f"s{number}"))
    return {f"h{number}": rng.choice(paths) for number in range(hosts)}


def fat_tree(rng: random.Random, fanouts: Sequence[int], free: int | None = None) -> Network:
    """One root. The last fanout is the hosts of a leaf, and `free` of all hosts are kept."""
    places = list(itertools.product(*map(range, fanouts)))
    kept = sorted(rng.sample(range(len(places)), free or len(places)))
    return {
        f"n{number}": tuple(
            "-".join(map(str, ["s", *places[number][:depth]])) for depth in range(len(fanouts))
        )
        for number in kept
    }


def slurm_conf(network: Network) -> str:
    children: dict[str, dict[str, dict[str, None]]] = {}
    for host, path in network.items():
        for parent, child in itertools.pairwise(path):
            children.setdefault(parent, {}).setdefault("Switches", {})[child] = None
        children.setdefault(path[-1], {}).setdefault("Nodes", {})[host] = None
    return "".join(
        f"SwitchName={name} {' '.join(f'{key}=' + ','.join(kind[key]) for key in kind)}\n"
        for name, kind in children.items()
    )
