"""OpenVINO GenAI, in process. Run it in an environment of its own.

python openvino_peer.py FOLDER    answers each line of JSON, as peers.py asks
"""

import json
import sys
import time

import numpy as np
import openvino
import openvino_genai as genai


class Peer:
    def __init__(self, folder):
        self._folder, self._pipelines = folder, {}

    def generate(self, shared, prompts, output, at_once, variant):
        """The variant is whether a long prompt goes in one step, or in its default chunks."""
        pipeline = self._pipeline(bool(shared), variant)

        def run(prompts, output):
            config = genai.GenerationConfig(max_new_tokens=output, ignore_eos=True)
            tensors = [openvino.Tensor(np.array([ids], np.int64)) for ids in prompts]
            for result in pipeline.generate(tensors, [config] * len(prompts)):
                assert len(result.m_generation_ids[0]) == output

        if shared:
            run([[*shared, 0]], 1)
        start = time.perf_counter()
        for first in range(0, len(prompts), at_once):
            run([shared + ids for ids in prompts[first : first + at_once]], output)
        return time.perf_counter() - start

    def score(self, texts):
        model = openvino.Core().compile_model(f"{self._folder}/openvino_model.xml", "CPU")
        logprobs = []
        for ids in texts:
            inputs = {
                "input_ids": np.array([ids]),
                "attention_mask": np.ones((1, len(ids)), np.int64),
                "position_ids": np.arange(len(ids))[None],
                "beam_idx": np.zeros(1, np.int32),
            }
            logits = model.create_infer_request().infer(inputs)[0][0, :-1].astype(np.float64)
            logprobs += list(logits[range(len(logits)), ids[1:]] - np.log(np.exp(logits).sum(1)))
        return float(np.exp(-np.mean(logprobs)))

    def _pipeline(self, caches_prefixes, variant):
        if (key := (caches_prefixes, variant)) not in self._pipelines:
            self._pipelines.clear()
            config = genai.SchedulerConfig()
            config.cache_size, config.enable_prefix_caching = 1, caches_prefixes
            config.max_num_batched_tokens = 2048 if variant else 256
            self._pipelines[key] = genai.ContinuousBatchingPipeline(self._folder, config, "CPU")
        return self._pipelines[key]


if __name__ == "__main__":
    peer = Peer(sys.argv[1])
    for line in sys.stdin:
        verb, arguments = json.loads(line)
        print(json.dumps(getattr(peer, verb)(**arguments)), flush=True)
