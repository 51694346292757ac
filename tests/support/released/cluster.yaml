nodes:
  - {name: desktop, cores: 8, memory_gb: 32, bandwidth_gb_s: 45, tflops: 0.6, labels: {room: a}}
  - {name: laptop, cores: 4, memory_gb: 12, labels: {room: a}}
  - {name: box, count: 2, cores: 16, gpus: 2, gpu_name: 24 GB GPU, memory_gb: 25.7,
     link_gbit_s: 10, link_latency_ms: 0.2}
