"""llama.cpp, in process. Run it in an environment of its own, with llama-cpp-python.

python llama_cpp_peer.py F16.gguf TYPE OUT.gguf    quantizes
python llama_cpp_peer.py MODEL.gguf                answers each line of JSON, as peers.py asks
"""

import ctypes
import json
import os
import sys
import time

import llama_cpp as llama
import numpy as np

SEQUENCES, CONTEXT, BATCH = 16, 4096, 2048
_silence = llama.llama_log_callback(lambda *_: None)


class Peer:
    def __init__(self, path):
        model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self._batch = llama.llama_batch_init(BATCH, 0, 1)
        self._contexts = {}
        for flash in 0, 1:
            for unified in False, True:
                settings = llama.llama_context_default_params()
                settings.n_threads = settings.n_threads_batch = len(os.sched_getaffinity(0))
                settings.n_ctx, settings.n_batch = CONTEXT, BATCH
                settings.n_seq_max, settings.kv_unified = SEQUENCES, unified
                settings.flash_attn_type = flash
                self._contexts[flash, unified] = llama.llama_init_from_model(model, settings)

    def generate(self, shared, prompts, output, at_once, variant):
        """The variant is flash attention. A shared or long prompt needs a unified cache."""
        self._use(variant, unified=bool(shared) or at_once == 1)
        self._decode([(0, 0, shared)] if shared else [])
        start = time.perf_counter()
        for first in range(0, len(prompts), at_once):
            for sequence in range(at_once):
                llama.llama_memory_seq_rm(self._memory, sequence, len(shared), -1)
                if shared and sequence:
                    llama.llama_memory_seq_cp(self._memory, 0, sequence, 0, len(shared))
            runs = [(n, len(shared), ids) for n, ids in enumerate(prompts[first : first + at_once])]
            for _ in range(output):
                best = self._decode(runs).argmax(1).tolist()
                runs = [(n, at + len(ids), [best[n]]) for n, at, ids in runs]
        return time.perf_counter() - start

    def score(self, texts):
        logprobs = []
        for ids in texts:
            self._use(0, unified=True)
            logits = self._decode([(0, 0, ids)], every=True)[:-1].astype(np.float64)
            logprobs += list(logits[range(len(logits)), ids[1:]] - np.log(np.exp(logits).sum(1)))
        return float(np.exp(-np.mean(logprobs)))

    def _use(self, flash, unified):
        self._context = self._contexts[flash, unified]
        self._memory = llama.llama_get_memory(self._context)
        llama.llama_memory_clear(self._memory, False)

    def _decode(self, runs, every=False):
        batch, count, rows = self._batch, 0, 0
        for sequence, position, ids in runs:
            for n, token in enumerate(ids):
                batch.token[count], batch.pos[count] = token, position + n
                batch.n_seq_id[count], batch.seq_id[count][0] = 1, sequence
                batch.logits[count] = wanted = every or n == len(ids) - 1
                count, rows = count + 1, rows + wanted
        if not count:
            return None
        batch.n_tokens = count
        assert llama.llama_decode(self._context, batch) == 0
        return np.ctypeslib.as_array(
            llama.llama_get_logits(self._context), (rows, self._vocabulary)
        )


def quantize(source, kind, target):
    settings = llama.llama_model_quantize_default_params()
    settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
    assert llama.llama_model_quantize(source.encode(), target.encode(), ctypes.byref(settings)) == 0


if __name__ == "__main__":
    llama.llama_log_set(_silence, None)
    llama.llama_backend_init()
    if sys.argv[2:]:
        quantize(*sys.argv[1:])
    else:
        peer = Peer(sys.argv[1])
        for line in sys.stdin:
            verb, arguments = json.loads(line)
            print(json.dumps(getattr(peer, verb)(**arguments)), flush=True)
