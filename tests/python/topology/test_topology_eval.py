"""topoeval's scores against their definitions."""

import itertools
import math
import random

import pytest

import topology_reference as reference
from topology_support import (
    TWO_LEAVES,
    error_of,
    json_of,
    listing,
    nodes_of,
    pod,
    text_of,
    write,
    write_job,
)

EVAL = "topoeval --topology t.conf --hosts hosts"


@pytest.mark.parametrize(("order", "cost", "worst"), [("abcd", 12, 0), ("acbd", 16, 4)])
def test_a_ring_by_hand(order, cost, worst):
    write_job(TWO_LEAVES, order)
    result = json_of(f"{EVAL} --tp-degree 8 --pp-degree 1 --dp-degree 4")
    assert (result["cost"], result["lower_bound"], result["reordered_cost"]) == (cost, 12, 12)
    assert result["rings"][0]["mean_per_hop"] == cost / 4
    assert len(result["worst_hosts"]) == worst
    rows = [line.split() for line in text_of(f"{EVAL} -t 8 -p 1 -d 4").splitlines()]
    assert ["0", "0", "4", str(cost), f"{cost / 4:.2f}", "12", ",".join(order)] in rows


def test_every_axis_in_any_rank_order():
    rng = random.Random(0)
    for _ in range(80):
        axes = rng.sample(["tp", "cp", "dp", "pp"], 4)
        degrees = {axis: rng.choice([1, 2, 3, 4]) for axis in axes}
        ranks = math.prod(degrees.values())
        per_host = rng.choice([n for n in (1, 2, 4, 8) if ranks % n == 0])
        network = reference.random_network(rng, ranks // per_host + 3, rng.randint(1, 9))
        hosts = rng.sample(list(network), ranks // per_host)
        write_job(network, hosts)
        flags = " ".join(f"-{axis[0]} {degree}" for axis, degree in degrees.items())
        result = json_of(f"{EVAL} {flags} -n {per_host} --order {'-'.join(axes)}")
        for axis in axes:
            slots = reference.host_groups(degrees, axis, per_host)
            groups = [[hosts[slot] for slot in group] for group in slots]
            cost = reference.chain_cost if axis == "pp" else reference.ring_cost
            pairs = [pair for group in groups for pair in itertools.product(group, group)]
            found = result["groups"][axis]
            assert found["cost"] == sum(cost(network, group) for group in groups)
            assert found["farthest"] == max(reference.distance(network, *pair) for pair in pairs)
            assert found["lower_bound"] == sum(
                min(cost(network, order) for order in itertools.permutations(group))
                for group in groups
            )


@pytest.mark.parametrize(
    ("flags", "grid"),
    [
        ("-t 2 -p 2 -d 8 -e 4", {"tp": 2, "ep": 4, "dp": 2, "pp": 2}),
        ("-t 2 -c 2 -p 2 -d 4 -e 8 --expert-tp-degree 1", {"ep": 8, "dp": 2, "pp": 2}),
        ("-t 2 -p 2 -d 8 -e 4 --order tp-dp-ep-pp", {"tp": 2, "dp": 2, "ep": 4, "pp": 2}),
    ],
)
def test_experts_have_a_grid_of_their_own(flags, grid):
    network = reference.random_network(random.Random(1), 16, 8)
    write_job(network, network)
    groups = [[f"h{slot}" for slot in group] for group in reference.host_groups(grid, "ep", 2)]
    expected = sum(reference.ring_cost(network, group) for group in groups)
    assert json_of(f"{EVAL} {flags} -n 2")["groups"]["ep"]["cost"] == expected


def test_hosts_that_changed_places_are_the_worst_placed():
    network = reference.fat_tree(random.Random(0), [2, 2, 4])
    hosts = list(network)
    hosts[2], hosts[13] = hosts[13], hosts[2]
    write_job(network, hosts)
    result = json_of(f"{EVAL} -t 8 -p 2 -d 8")
    named = [(host["host"], host["first_rank"]) for host in result["worst_hosts"]]
    assert named == [("n13", 16), ("n2", 104)]
    assert result["reordered_cost"] == 40


def test_a_switch_for_each_host_does_not_hide_the_worst_placed():
    network = {f"h{n}": ("block", "near" if n < 6 else "far", f"own{n}") for n in range(8)}
    write_job(network, network)
    worst = json_of(f"{EVAL} -t 8 -p 1 -d 8")["worst_hosts"]
    assert [host["host"] for host in worst] == ["h6", "h7"]


def test_a_tensor_group_without_nvlink_gets_a_warning():
    write("t.conf", "BlockName=x Nodes=a,b\nBlockName=y Nodes=c,d\n")
    for order, warnings in {"a b c d": 0, "a c b d": 1}.items():
        write("hosts", order)
        assert len(json_of(f"{EVAL} -t 8 -p 1 -d 2 -n 4")["warnings"]) == warnings


def evaluate_pods(pods, flags, how=json_of):
    write("t.json", listing(nodes_of(TWO_LEAVES) + pods))
    return how(f"topoeval job --topology t.json -t 8 -p 1 {flags}")


def indexed(index, job=0):
    return {
        "batch.kubernetes.io/job-completion-index": str(index),
        "jobset.sigs.k8s.io/job-index": str(job),
    }


@pytest.mark.parametrize(
    "pods",
    [
        [pod("job-worker-10", "a"), pod("job-worker-9", "c"), pod("job-launcher-12345", "d")],
        [pod("job-worker-0", "a"), pod("job-master-0", "c"), pod("other-worker-1", "d")],
        [pod("job-1", "a"), pod("job-0", "c")],
        [pod("job-1-x", "a", labels=indexed(1)), pod("job-0-y", "c", labels=indexed(0))],
        [pod("job-x", "a", labels=indexed(0, 1)), pod("job-y", "c", labels=indexed(0, 0))],
        [pod("job-worker-0-x", "d", phase="Failed"), pod("job-worker-0-y", "c"), pod("job-1", "a")],
        [pod(f"job-worker-{number}", host) for number, host in enumerate("ccaa")],
    ],
    ids=["mpi", "kubeflow", "stateful-set", "indexed-job", "jobset", "replaced", "two-per-node"],
)
def test_pods_are_taken_in_rank_order(pods):
    assert evaluate_pods(pods, "-d 2")["hosts"] == ["c", "a"]


def test_a_missing_worker_is_named():
    pods = [pod("job-worker-1", "a"), pod("job-worker-3", "b")]
    words = 'a worker is missing between "job-worker-1" and "job-worker-3"'
    assert words in evaluate_pods(pods, "-d 2")["warnings"][0]
    assert words in evaluate_pods(pods, "-d 3", error_of)
    jobs = [pod("job-x", "a", labels=indexed(0, 0)), pod("job-y", "b", labels=indexed(0, 1))]
    assert not evaluate_pods(jobs, "-d 2")["warnings"]


def test_pods_on_one_node_are_no_distance_apart():
    pods = [pod(f"job-worker-{number}", host) for number, host in enumerate("abab")]
    result = evaluate_pods(pods, "-d 4")
    assert (result["cost"], result["lower_bound"]) == (8, 4)


@pytest.mark.parametrize(
    ("pods", "message"),
    [
        ([pod("job-worker-0", "a"), pod("job-worker-1", "")], '"job-worker-1" has no node yet'),
        ([pod("job-worker-0", "a"), pod("job2-worker-0", "b")], "have the same worker number"),
        ([pod("job-worker-0", "a")], 'need 2 hosts, but "job" has 1 pod'),
        ([pod("jbo-worker-0", "a")], 'or see "jbo-worker-0"'),
        ([], "lists no pods"),
    ],
)
def test_pods_that_make_no_job(pods, message):
    assert message in evaluate_pods(pods, "-d 2", error_of)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-t 8 -p 1 -d 5", "too few hosts: tp*pp*dp = 8*1*5 = 40 ranks at 8 per host need 5"),
        ("-t 8 -p 1 -d 3", "too many hosts"),
        ("-t 3 -p 1 -d 3", "9 ranks do not fill hosts of 8"),
        ("-t 0 -p 1 -d 4", "--tp-degree: "),
        ("-t 8 -p 1", "--dp-degree is required"),
        ("-t 1e9 -p 1e9 -d 1e9", "more than 4,194,304 ranks"),
        ("-t 8 -p 1 -d 4 -e 3", "does not divide"),
        ("-t 8 -p 1 -d 4 --order tp-pp", "leaves out dp"),
        ("-t 8 -p 1 -d 4 --order tp-xp", '"xp" is no axis'),
        ("-t 8 -p 1 -d 4 job", "give only one"),
    ],
)
def test_degrees_that_do_not_fit(flags, message):
    write_job(TWO_LEAVES, "abcd")
    assert message in error_of(f"{EVAL} {flags}")
