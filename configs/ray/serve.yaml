# serve run configs/ray/serve.yaml, or serve deploy configs/ray/serve.yaml
# Stagecoach must be installed on every node. `args` takes any setting.
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1
  port: 8000
applications:
  - name: stagecoach
    route_prefix: /
    import_path: serving:build_app
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      stages: 2
