# kubectl apply -f configs/ray/rayservice.yaml, with the KubeRay operator installed.
# `stagecoach:latest` stands for an image of your own in which Stagecoach is installed.
# It listens on every interface, so set STAGECOACH_API_KEY in the head's container.
# Without a key, list the service's names under `allowed_hosts` in `args`.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: stagecoach
spec:
  serveConfigV2: |
    proxy_location: HeadOnly
    http_options:
      host: 0.0.0.0
      port: 8000
    applications:
      - name: stagecoach
        route_prefix: /
        import_path: serving:build_app
        args:
          model: HuggingFaceTB/SmolLM2-360M-Instruct
          stages: 2
          node_wait: 600  # Worker pods may still be pulling the image.
  rayClusterConfig:
    rayVersion: "2.61.0"
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # The head runs the HTTP server and the engine, and no stage.
      template:
        spec:
          containers:
            - name: ray-head
              image: stagecoach:latest
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: "2", memory: 6Gi}
    workerGroupSpecs:
      - groupName: stages
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: stagecoach:latest
                # Only the head has a Serve proxy. KubeRay's own readiness probe asks for one, so
                # workers show as not ready and get no traffic. They still run their stages.
                resources:
                  limits: {cpu: "4", memory: 8Gi}
