# stagecoach plan configs/partition.yaml
# The vision module, the MTP layer and the recompute marks show in the plan and are not served.
model: HuggingFaceTB/SmolLM2-135M-Instruct
stages: 2
chunks: 2
count_embedding: true
count_output: true
mtp_layers: 1
recompute: {full: [3, 1], selective: true}
modules:
  - {name: vision, layers: 6, offsets: [[2, 2], [-1, -1]]}
  - {name: language}
