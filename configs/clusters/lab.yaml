# Three unequal machines. Memory and speed are for one GPU.
nodes:
  - {name: server, gpus: 1, gpu_name: 80 GB GPU, memory_gb: 85, bandwidth_gb_s: 1800, tflops: 270,
     link_gbit_s: 25, link_latency_ms: 0.2}
  - {name: tower, gpus: 2, gpu_name: 48 GB GPU, memory_gb: 48, bandwidth_gb_s: 780, tflops: 150,
     link_gbit_s: 25, link_latency_ms: 0.2}
  - {name: desktop, gpus: 1, gpu_name: 32 GB GPU, memory_gb: 34, bandwidth_gb_s: 1500, tflops: 200,
     link_gbit_s: 10, link_latency_ms: 0.2}
