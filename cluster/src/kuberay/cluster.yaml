# Needs KubeRay 1.5.1 or later, and an image in which `ray-ascend setup` has run.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: {name}
  namespace: {namespace}
spec:
  rayVersion: {ray_version}
  # Ray does not start without a token. The operator keeps one in a Secret of the cluster's name.
  authOptions:
    mode: token
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
      object-store-memory: "1073741824"
    template:
      spec:
        containers:
          - name: ray-head
            image: {image}
            env:
              - name: YR_DS_WORKER_ARGS
                value: --shared_memory_size_mb=2048
            resources:
              limits:
                cpu: "2"
                memory: 8Gi
            volumeMounts:
              - name: shared-memory
                mountPath: /dev/shm
        volumes:
          - name: shared-memory
            emptyDir:
              medium: Memory
              sizeLimit: 3Gi
  workerGroupSpecs:
    - groupName: {group}
      replicas: {workers}
      minReplicas: {workers}
      maxReplicas: {workers}
      rayStartParams:
        # The inner quotes are for the shell, and the autoscaler expects them too.
        resources: {resources}{gpus}
        object-store-memory: "{object_store_bytes}"
      template:
        spec:
          containers:
            - name: ray-worker
              image: {image}
              env:
                - name: YR_DS_WORKER_ARGS
                  value: --shared_memory_size_mb={store_mib}
              resources:
                limits:
                  cpu: "{cpus}"
                  # Shared memory counts against this limit.
                  memory: {memory_gib}Gi
                  {device_resource}: "{devices}"
              volumeMounts:
                - name: shared-memory
                  mountPath: /dev/shm
                - name: driver
                  mountPath: {driver}
                  readOnly: true
          volumes:
            # Room for the datasystem and for Ray's object store.
            - name: shared-memory
              emptyDir:
                medium: Memory
                sizeLimit: {shared_mib}Mi
            - name: driver
              hostPath:
                path: {driver}
                type: Directory
