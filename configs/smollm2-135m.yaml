# stagecoach serve configs/smollm2-135m.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
stages: 2
