# Four servers of eight GPUs. Memory and speed are for one GPU.
nodes:
  - {name: server, count: 4, gpus: 8, gpu_name: 141 GB GPU, memory_gb: 150, bandwidth_gb_s: 4000,
     tflops: 600, link_gbit_s: 200, link_latency_ms: 0.05}
