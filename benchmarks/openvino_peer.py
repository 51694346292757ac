"""OpenVINO GenAI's side: `python -m benchmarks.openvino_peer time FILE.gguf`, as `llama_peer`.

It keeps its own defaults, so it rounds KV to 8 bits, and computes in bfloat16 where it can.
The job `time-float32` forbids the second.
"""

import json
import os
import sys
import time

import openvino_genai

from benchmarks.workloads import WARM_UP, Workload, prompt


def tokens_per_second(pipeline: openvino_genai.ContinuousBatchingPipeline, work: Workload) -> float:
    options = openvino_genai.GenerationConfig(max_new_tokens=work.new_tokens, ignore_eos=True)
    encode, start, prompt_tokens = pipeline.get_tokenizer().encode, time.perf_counter(), 0
    for _ in range(work.waves):
        ids = [encode(prompt(work.sentences)).input_ids for _ in range(work.clients)]
        prompt_tokens += sum(one.size for one in ids)
        answers = pipeline.generate(ids, [options] * len(ids))
        if {len(answer.m_generation_ids[0]) for answer in answers} != {work.new_tokens}:
            raise RuntimeError("OpenVINO ended an answer early")
    return work.rate(prompt_tokens, time.perf_counter() - start)


if __name__ == "__main__":
    (scheduler := openvino_genai.SchedulerConfig()).enable_prefix_caching = False
    scheduler.cache_size, options = 1, {"INFERENCE_NUM_THREADS": len(os.sched_getaffinity(0))}
    options |= {"INFERENCE_PRECISION_HINT": "f32"} if sys.argv[1] == "time-float32" else {}
    peer = openvino_genai.ContinuousBatchingPipeline(sys.argv[2], scheduler, "CPU", options)
    tokens_per_second(peer, WARM_UP)
    print(json.dumps(tokens_per_second(peer, Workload(*json.load(sys.stdin)))))
