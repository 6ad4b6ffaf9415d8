# One sweep on Kubernetes, with KubeRay. Set the image, the volume claim and the sweep; then kubectl apply -f.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: reid-sweep
spec:
  entrypoint: reid sweep /data/study.yaml --address auto --workspace /data/reid-workspace
  shutdownAfterJobFinishes: true
  backoffLimit: 3 # each retry continues where the last one stopped
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # the head runs the driver and no trials
      template:
        spec:
          containers:
            - name: head
              image: YOUR_REGISTRY/reid:latest
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts:
                - {name: data, mountPath: /data}
          volumes:
            - name: data
              persistentVolumeClaim: {claimName: reid-data} # must be ReadWriteMany
    workerGroupSpecs:
      - groupName: gpu
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: YOUR_REGISTRY/reid:latest
                resources:
                  limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
                volumeMounts:
                  - {name: data, mountPath: /data}
            volumes:
              - name: data
                persistentVolumeClaim: {claimName: reid-data}
