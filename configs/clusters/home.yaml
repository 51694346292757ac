# stagecoach plan MODEL --cluster configs/clusters/home.yaml
nodes:
  - {name: desktop, cores: 8, memory_gb: 32, bandwidth_gb_s: 45, tflops: 0.6}
  - {name: laptop, cores: 4, memory_gb: 12, bandwidth_gb_s: 20, tflops: 0.2}
  - {name: board, cores: 4, memory_gb: 4, bandwidth_gb_s: 4, tflops: 0.02, link_gbit_s: 0.1}
