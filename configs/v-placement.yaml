# Two ranges on each stage. Stage 0 has both ends, so the tied embedding is held once.
model: HuggingFaceTB/SmolLM2-135M-Instruct
stages: 2
placement: v
offsets: [[0, 2], [-3, 3]]  # By chunk, then stage, on top of 7 layers each.
