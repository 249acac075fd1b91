"""The live commands, through the real kubectl and aws. scripts/cluster_tools.sh installs them."""

import contextlib
import json
import os
import random
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

import topology_reference as reference
from cluster_servers import LOOPBACK, TOOLS, Ec2, Kubernetes, client_environment
from topology_support import GKE, error_of, instance, json_of, node, pod, text_of, write

# On AWS without labels, and more than one call to EC2 may name.
BARE = reference.fat_tree(random.Random(0), [4, 8, 8], 230)
BIG_JOB = random.Random(1).sample(list(BARE), 104)
LABELLED = {f"z{n}": ("block", f"sub{n // 3}", f"host{n}") for n in range(6)}
ON_GKE = "-i a3-ultragpu-8g -r us-central1 -a us-central1a -t 8 -p 1"
ON_AWS = "-i p5.48xlarge -r us-east-1 -a us-east-1a -t 8"


def fill(kubernetes):
    kubernetes.create({"kind": "Namespace", "metadata": {"name": "team"}})
    for number, name in enumerate(BARE):
        item = node(name, spec={"providerID": f"aws:///us-east-1a/i-{name}"} if number else {})
        if not number:
            drivers = json.dumps({"fsx.csi.aws.com": f"i-{name}"})
            item["metadata"]["annotations"] = {"csi.volume.kubernetes.io/nodeid": drivers}
        kubernetes.create(item)
    # These push the labelled nodes onto kubectl's second page.
    for number in range(270):
        kubernetes.create(node(f"web{number}", kind="m7i.large"))
    for name, path in LABELLED.items():
        kubernetes.create(node(name, path, GKE, kind="a3-ultragpu-8g", zone="us-central1a"))
    for number, name in enumerate(BIG_JOB):
        kubernetes.create(pod(f"big-worker-{number}", name))
    for number, name in enumerate(["z3", "z0"]):
        kubernetes.create(pod(f"small-worker-{number}", name, namespace="team", gpus=8))
    kubernetes.create(pod("over-worker-0", "z1", phase="Succeeded", gpus=8))
    kubernetes.allow_guest("nodes")
    kubernetes.allow_guest("pods", "default")


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    if not (TOOLS / "kube-apiserver").exists() and not os.environ.get("CI"):
        pytest.skip("needs scripts/cluster_tools.sh")
    folder = tmp_path_factory.mktemp("cluster")
    with contextlib.ExitStack() as stack:
        kubernetes = Kubernetes(folder, stack)
        fill(kubernetes)
        instances = [instance(f"i-{name}", path) for name, path in BARE.items()]
        ec2 = Ec2([*instances, instance("i-stranger", ["s"])], stack)
        yield SimpleNamespace(ec2=ec2, env=client_environment(folder, kubernetes, ec2))


@pytest.fixture
def live(servers):
    servers.ec2.requests.clear()
    return servers


def test_a_job_on_aws_is_asked_about_a_hundred_ids_at_a_time(live):
    result = json_of("topoeval big -t 8 -p 4 -d 26", env=live.env)
    assert (result["hosts"], result["warnings"]) == (BIG_JOB, [])
    assert result["cost"] == reference.rings_cost(BARE, BIG_JOB, 26)
    assert [len(request["ids"]) for request in live.ec2.requests] == [100] * 5 + [4]
    assert all("/us-east-1/ec2/" in request["signature"] for request in live.ec2.requests)


def test_free_hosts_on_aws_are_fetched_page_by_page(live):
    free = sorted(set(BARE) - set(BIG_JOB))
    output = text_of(f"topoassign {ON_AWS} -p 6 -d 21", env=live.env)
    assert sorted(output.splitlines()[-len(free) :]) == [f"i-{name}" for name in free]
    assert [request.get("NextToken") for request in live.ec2.requests] == [None, "100", "200"]


@pytest.mark.parametrize("flag", ["--namespace team", "--context team"])
def test_labelled_nodes_need_no_aws(live, flag):
    assert json_of(f"topoviz small {flag}", env=live.env)["hosts"] == ["z3", "z0"]
    assert "z0\nworker 1\npod small-worker-1\na3-ultragpu-8g" in Path("graph.html").read_text()
    assert live.ec2.requests == []


def test_other_namespaces_occupy_nodes_and_finished_pods_do_not(live):
    assert json_of(f"topoassign {ON_GKE} -d 4", env=live.env)["hosts"] == ["z1", "z2", "z4", "z5"]
    assert "has 4 free (and 2 busy)" in error_of(
        f"topoassign {ON_GKE} -d 5 --namespace team", env=live.env
    )
    guest = json_of(f"topoassign {ON_GKE} -d 6 --context guest", env=live.env)
    assert "you may not list the pods of other namespaces" in guest["warnings"][0]


def test_what_kubectl_saves_works_offline(live):
    save = [TOOLS / "kubectl", "get", "nodes,pods", "--all-namespaces", "-o", "json"]
    write("saved.json", subprocess.check_output(save, env=live.env, text=True))
    assert json_of("topoeval small --topology saved.json -t 8 -p 1 -d 2")["cost"] == 12
    assert json_of(f"topoassign --topology saved.json {ON_GKE} -d 2")["hosts"] == ["z1", "z2"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("topoviz small", 'starts with "small"; check the prefix, --namespace and --context'),
        ("topoviz big --context down", "was refused"),
        ("topoviz big --context $(touch${IFS}ran)", "$(touch${IFS}ran)"),
        ("topoviz big --kubeconfig missing", "`kubectl get pods` failed with status 1: error: "),
        ("topoviz small --context guest --namespace team", "Forbidden"),
        ("topoviz big --profile denied", "(UnauthorizedOperation)"),
        (f"topoassign {ON_AWS} -p 1 -d 1 -i m7i.large", 'no node of type "m7i.large" has'),
        (f"topoassign {ON_AWS} -p 1 -d 1 -i p6", "there are no p6 in us-east-1a"),
    ],
)
def test_a_clients_failure_is_passed_on(live, line, message):
    assert message in error_of(line, env=live.env)
    assert not Path("ran").exists()


def test_a_silent_server_meets_the_timeout(live):
    with socket.create_server((LOOPBACK, 0)) as silent:
        config = json.loads(Path(live.env["KUBECONFIG"]).read_text())
        config["clusters"][0]["cluster"]["server"] = f"https://{LOOPBACK}:{silent.getsockname()[1]}"
        write("silent", config)
        message = error_of("topoviz big --kubeconfig silent --timeout 0.3", env=live.env)
    assert "`kubectl get pods` gave no answer in 300.0 ms" in message


def test_a_missing_aws_is_named(live, tmp_path):
    (tmp_path / "kubectl").symlink_to(TOOLS / "kubectl")
    message = error_of("topoviz big", env={**live.env, "PATH": str(tmp_path)})
    assert message.startswith("aws is not on PATH; the nodes have no topology labels")


def test_a_missing_kubectl_or_flag_is_named():
    assert error_of("topoviz big").startswith("kubectl is not on PATH; install it")
    assert "all of --instance-type, --region and --az" in error_of("topoassign -t 8 -p 1 -d 1 -r x")
    assert "give --topology FILE, or a pod name prefix" in error_of("topoviz")
