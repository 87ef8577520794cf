"""Reads manifests with Ray's autoscaler, and prints one JSON line for each group of pods.

Each has the resources that the autoscaler sees, and the flags that the operator would give bash.
"""

import json
import sys

import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr as derive,
)

for document in yaml.safe_load_all(sys.argv[1]):
    if not document["kind"].startswith("Ray"):
        continue
    spec = document["spec"]
    spec = spec.get("rayClusterSpec") or spec.get("rayClusterConfig") or spec
    node_types = derive({"metadata": document["metadata"], "spec": spec})["available_node_types"]
    for group in [spec["headGroupSpec"], *spec["workerGroupSpecs"]]:
        resources = node_types[group.get("groupName", "headgroup")]["resources"]
        parameters = sorted(group.get("rayStartParams", {}).items())
        flags = [
            f"--{key}={value}" for key, value in parameters if key in ("num-gpus", "resources")
        ]
        accelerators = {key: n for key, n in resources.items() if key not in ("CPU", "memory")}
        print(json.dumps({"resources": accelerators, "flags": " ".join(flags)}))
