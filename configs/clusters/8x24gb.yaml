# Memory and speed are for one GPU.
nodes:
  - name: box
    count: 2
    gpus: 4
    gpu_name: 24 GB GPU
    memory_gb: 25.7
    bandwidth_gb_s: 900
    tflops: 140
    link_gbit_s: 10
    link_latency_ms: 0.2
