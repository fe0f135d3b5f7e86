"""Perplexity on prose and code that every Python has: its language reference."""

import math
import statistics
from pydoc_data.topics import topics

import transformers

from tests.rig.local import LocalEngine

WINDOW = 512


def texts_for(model, windows):
    """Spread evenly through it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model).backend_tokenizer
    ids = tokenizer.encode("\n".join(text for _, text in sorted(topics.items()))).ids
    starts = range(0, len(ids) - WINDOW, len(ids) // windows)
    return [ids[start : start + WINDOW] for start in starts][:windows]


def perplexity(model, texts, threads, **settings):
    engine = LocalEngine(model, **settings)
    engine.device.use_threads(threads)
    wholes = engine.run([engine.request(ids, max_tokens=1, prompt_logprobs=0) for ids in texts])
    return math.exp(-statistics.fmean(e.logprob for w in wholes for e in w.prompt_logprobs))
