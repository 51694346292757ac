# stagecoach plan configs/schedule.yaml --cluster configs/clusters/home.yaml
# One range on each named node, the end exclusive. On a live cluster, give addresses or labels.
model: HuggingFaceTB/SmolLM2-360M-Instruct
schedule:
  desktop: [0, 24]
  laptop: [24, 32]
