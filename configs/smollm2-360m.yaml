# The number of stages, their nodes and their layers are left to the planner.
model: HuggingFaceTB/SmolLM2-360M-Instruct
served_model_name: smollm2
max_model_len: 4096
max_num_seqs: 32
