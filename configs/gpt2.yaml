# A split by hand. GPT-2 has no chat template, so it answers /v1/completions only.
model: openai-community/gpt2
layers: [5, 5, 2]
