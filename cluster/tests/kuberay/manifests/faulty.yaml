# One of each fault. `mended.yaml` is what --fix makes of it.
apiVersion: v1
kind: ConfigMap
metadata:
  name: not-ours
data:
  resources: '{"NPU": 1}'
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: training
  namespace: default
  annotations:
    motto: “prose may use curly quotes”
spec:
  enableInTreeAutoscaling: true
  headGroupSpec:
    rayStartParams:
      num-cpus: 0
    template:
      spec:
        containers:
          - name: head
  workerGroupSpecs:
    - &worker
      groupName: split
      minReplicas: 0
      maxReplicas: 2
      rayStartParams:
        resources: '{"NPU": 1}' # one card
      template:
        spec:
          containers:
            - name: worker
              resources:
                limits: {cpu: 4, huawei.com/Ascend910: 1}
    - <<: *worker
      groupName: miscounted
      rayStartParams:
        resources: '"{\"NPU\": 8, \"rack\": 2}"'
    - <<: *worker
      groupName: undeclared
      rayStartParams:
        metrics-export-port: "8080"
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rollout
  namespace: default
spec:
  entrypoint: ./rollout
  entrypointResources: '{"NPU": 1}'
  rayClusterSpec:
    headGroupSpec:
      rayStartParams:
        num-gpus: "2"
        resources: '"{\"NPU\": 2}"'
      template:
        spec:
          containers:
            - name: head
              resources:
                limits:
                  cpu: 4
                  hygon.com/dcunum: 2
                  hygon.com/dcumem: 2000
    workerGroupSpecs: []
---
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: serving
  namespace: default
spec:
  serveConfigV2: |
    applications:
      - name: NPU-model
        deployments:
          - name: Model
            ray_actor_options:
              resources: {"NPU": 0.5}
  rayClusterConfig:
    headGroupSpec:
      resources:
        DCU: "4"
        GPU: "2"
      template:
        spec:
          containers:
            - name: head
              resources:
                limits:
                  cpu: 4
                  hygon.com/dcu: 2
    workerGroupSpecs: []
