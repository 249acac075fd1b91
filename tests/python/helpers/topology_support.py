"""Runs the topology commands, and writes the files that they read."""

import json
import subprocess
from pathlib import Path

from support import COMMAND
from topology_reference import slurm_conf

# No kubectl or aws can be found, so a test cannot reach anyone's cluster by mistake.
OFFLINE = {"PATH": "/nonexistent"}

EKS = [f"topology.k8s.aws/network-node-layer-{layer}" for layer in range(1, 5)]
GKE = [f"cloud.google.com/gce-topology-{level}" for level in ("block", "subblock", "host")]

TWO_LEAVES = {"a": ("top", "s1"), "b": ("top", "s1"), "c": ("top", "s2"), "d": ("top", "s2")}


def run(line, *more, env=OFFLINE):
    words = [COMMAND, *line.split(), *more]
    return subprocess.run(words, capture_output=True, text=True, env=env, timeout=120)


def text_of(line, *more, env=OFFLINE):
    result = run(line, *more, env=env)
    assert result.returncode == 0, result.stderr
    return result.stdout


def json_of(line, *more, env=OFFLINE):
    return json.loads(text_of(line, *more, "--json", env=env))


def error_of(line, *more, env=OFFLINE):
    result = run(line, *more, env=env)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1), result
    return result.stderr


def write(name, content):
    Path(name).write_text(content if isinstance(content, str) else json.dumps(content, indent=1))


def write_job(network, hosts=()):
    write("t.conf", slurm_conf(network))
    write("hosts", "\n".join(hosts))


def write_run(*blamed, kind="straggler"):
    """A run record with a verdict on each of these nodes, each worse than the last."""
    header = {"format": "dlinspect-record", "version": 1, "start_step": 0, "world_size": 32}
    verdict = {"kind": kind, "rank": 9, "phase": "backward", "lost_s_per_step": 0.1}
    steps = [
        {"step": step, "time": 0, "verdicts": [{**verdict, "node": name, "slowdown": step / 10}]}
        for step, name in enumerate(blamed, 1)
    ]
    Path("run").mkdir(exist_ok=True)
    write("run/verdicts-0000.jsonl", "".join(json.dumps(line) + "\n" for line in [header, *steps]))


def node(name, path=(), keys=EKS, *, kind="p5.48xlarge", zone="us-east-1a", labels=(), **members):
    labels = {
        "node.kubernetes.io/instance-type": kind,
        "topology.kubernetes.io/region": zone[:-1],
        "topology.kubernetes.io/zone": zone,
        **dict(zip(keys, path, strict=False)),
        **dict(labels),
    }
    return {"kind": "Node", "metadata": {"name": name, "labels": labels}, **members}


def pod(name, host, *, namespace="default", phase="Running", gpus=0, **metadata):
    resources = {"limits": {"nvidia.com/gpu": str(gpus)}} if gpus else {}
    container = {"name": "main", "image": "none", "resources": resources}
    return {
        "kind": "Pod",
        "metadata": {"name": name, "namespace": namespace, **metadata},
        "spec": {"nodeName": host, "containers": [container]},
        "status": {"phase": phase},
    }


def instance(name, path, kind="p5.48xlarge", zone="us-east-1a"):
    return {
        "InstanceId": name,
        "InstanceType": kind,
        "AvailabilityZone": zone,
        "NetworkNodes": list(path),
    }


def nodes_of(network, keys=EKS):
    return [node(name, path, keys) for name, path in network.items()]


def listing(items):
    return {"apiVersion": "v1", "kind": "List", "items": items}
