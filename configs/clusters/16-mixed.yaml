# Memory and speed are for one GPU.
nodes:
  - {name: large, gpus: 4, gpu_name: 141 GB GPU, memory_gb: 150, bandwidth_gb_s: 4200, tflops: 700,
     link_gbit_s: 100, link_latency_ms: 0.1}
  - {name: middle, gpus: 8, gpu_name: 80 GB GPU, memory_gb: 85, bandwidth_gb_s: 1800, tflops: 270,
     link_gbit_s: 100, link_latency_ms: 0.1}
  - {name: small, gpus: 4, gpu_name: 48 GB GPU, memory_gb: 48, bandwidth_gb_s: 780, tflops: 250,
     link_gbit_s: 25, link_latency_ms: 0.2}
