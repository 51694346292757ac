model: ../model
stages: 2
count_embedding: true
count_output: true
count_mtp: true
mtp_layers: 1
recompute: {full: [1, 0], selective: true}
modules:
  - {name: vision, layers: 2, offsets: [1, -1], mtp_layers: 0, count_mtp: false,
     count_embedding: false, count_output: false, recompute: {full: true}}
  - {name: language}
