# One search on Kubernetes, with the KubeRay operator. Replace FILL_IN_image, then run
# `kubectl apply -f rayjob.yaml`. See docs/cluster.md.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: fewshot-results
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 50Gi}
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: fewshot-search
spec:
  # KubeRay pastes this into another shell command, so it must not contain && or a semicolon.
  entrypoint: env --chdir /results python -m pipeline.search --space lmpnet --data omniglot --time 1h
  shutdownAfterJobFinishes: true
  backoffLimit: 2  # a retry gets a new cluster, and resumes from the volume
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # the head runs only the driver
      template:
        spec:
          securityContext: {fsGroup: 1000}
          containers:
            - name: ray-head
              image: &image FILL_IN_image
              env:
                - {name: FEWSHOT_CACHE, value: /results/cache}  # keeps downloads and shards
              resources:
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts:
                - {name: results, mountPath: /results}
          volumes:
            - name: results
              persistentVolumeClaim: {claimName: fewshot-results}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: *image
                resources:
                  limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
