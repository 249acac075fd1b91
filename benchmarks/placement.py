"""topoassign's time on 16,384 hosts, and its cost against dlcalc's rule and the optimum.

usage: placement.py [--trees N]
"""

import argparse
import json
import random
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/python/helpers"))

import topology_reference as reference
from topology_reference import Network

COMMAND = Path(sys.executable).parent / "dlinspect"
HOSTS = 16_384
TARGET_S = 1.0
# Hosts in a ring, and rings.
JOBS = [(2, 8192), (7, 1000), (48, 64), (100, 163), (512, 16), (1000, 8), (8192, 2), (8192, 1)]


def children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def assign(network: Network, size: int, rings: int) -> tuple[int, int, float]:
    """The checked cost, its lower bound, and the CPU time of the whole command."""
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(reference.slurm_conf(network))
        file.flush()
        flags = f"--topology {file.name} -t 8 -p {rings} -d {size} --json"
        start = children_cpu_s()
        result = json.loads(subprocess.check_output([COMMAND, "topoassign", *flags.split()]))
        seconds = children_cpu_s() - start
    hosts, cost = result["hosts"], result["cost"]
    if len(set(hosts)) != size * rings or cost != reference.rings_cost(network, hosts, size):
        raise SystemExit(f"WRONG RESULT for {rings} rings of {size}")
    return cost, result["lower_bound"], seconds


def large_networks(rng: random.Random) -> None:
    networks = {
        "fat tree, all free": reference.fat_tree(rng, [32, 32, 16]),
        "fat tree, half free": reference.fat_tree(rng, [32, 32, 32], HOSTS),
        "four levels, sparse": reference.fat_tree(rng, [8, 16, 32, 18], HOSTS),
        "a switch for each host": reference.fat_tree(rng, [64, 32, 18, 1], HOSTS),
        "random tree": reference.random_network(rng, HOSTS, 4000),
    }
    print(f"{HOSTS:,} free hosts, {len(JOBS)} jobs on each network; target {TARGET_S:.0f} s")
    print(f"{'':24}{'median s':>9}{'worst s':>9}{'peer / ours':>16}{'worst ours / bound':>20}")
    for name, network in networks.items():
        peer = reference.peer_order(network, rng)
        times, gains, gaps = [], [], []
        for size, rings in JOBS:
            cost, bound, seconds = assign(network, size, rings)
            times.append(seconds)
            gains.append(reference.rings_cost(network, peer[: size * rings], size) / cost)
            gaps.append(cost / bound)
        met = max(times) < TARGET_S and min(gains) >= 1
        print(
            f"{name:24}{statistics.median(times):9.2f}{max(times):9.2f}"
            f"{min(gains):8.2f} to {max(gains):.2f}{max(gaps):20.3f}  {'met' if met else 'MISSED'}"
        )


def small_networks(rng: random.Random, trees: int, fewest: int, most: int) -> None:
    exact = peer_exact = worse = 0
    for _ in range(trees):
        network = reference.random_network(rng, rng.randint(fewest, most), rng.randint(2, 7))
        size = rng.randint(2, len(network) // 2)
        rings = rng.choice([len(network) // size, rng.randint(1, len(network) // size)])
        cost = assign(network, size, rings)[0]
        best = reference.brute_force(network, size, rings, every_order=most <= 9)
        peer = reference.peer_order(network, rng)[: size * rings]
        peer_cost = reference.rings_cost(network, peer, size)
        exact += cost == best
        peer_exact += peer_cost == best
        worse += cost > peer_cost
    print(
        f"{trees} random trees of {fewest} to {most} hosts: optimal in {exact}, "
        f"the peer's rule in {peer_exact}; worse than the peer in {worse}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trees", type=int, default=500)
    trees = parser.parse_args().trees
    large_networks(random.Random(0))
    for fewest, most in [(4, 9), (10, 16), (17, 24)]:
        small_networks(random.Random(most), trees, fewest, most)


if __name__ == "__main__":
    main()
