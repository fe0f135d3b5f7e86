"""A real Llama checkpoint, with its weights set by hand, that answers any chat with a given text.

The model finds its place by what it has just said, so it needs to know nothing of the template.
Attention layer k looks back 2**k tokens, which builds a hash of the last 1, 2, 4, ... tokens. Each
place in the text has a neuron that knows the hash of the longest such window before it. Of those
that match, the one with the longest window speaks. If none matches, the text starts.

So a prompt that ends as the text begins is continued. The hashes need float32.
"""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CUE = "tool-result-4217"
CONTEXT = 16_384

_HEAD, _THETA = 32, 1e6
_HASH = 16  # dimensions for each block of a window, and for the bits of a token's id
_NEAR = 0.1  # the squared distance within which two hashes are the same
_SHARP = 60.0  # in logits or scores, a lead that nothing overcomes
_LINEAR = 2.0**20  # with this gain, and its square as epsilon, a norm changes nothing
_ONE, _SAID = 0, slice(1, 1 + _HASH)  # dimensions of the residual stream


def save_scripted(
    folder, template, first, second="", special=(), end="<|im_end|>", cue=CUE, added=(), more=()
):
    """It says `first`, or `second` once the prompt has `cue`, and then `end`.

    `end` may be a pair, with one for each text. `special`, `added` and the cue are tokens of their
    own, of which decoding skips only the first kind. Everything else goes byte by byte. `more` has
    further answers, each as its cue, text and end. A prompt may have only one of the cues.
    """
    first_end, end = (end, end) if isinstance(end, str) else end
    cues, texts, ends = zip((cue, second, end), *more, strict=True)
    if any(cue in first for cue in cues):
        raise ValueError("the first text may not have a cue")
    tokenizer = _tokenizer(template, [*special, first_end, *ends], [*added, *cues], end)
    scripts = [
        tokenizer.encode(text + last, add_special_tokens=False)
        for text, last in zip((first, *texts), (first_end, *ends), strict=True)
    ]
    for script in scripts:
        _refuse_repetition(script)
    with torch.no_grad():
        wiring = _Wiring(scripts, tokenizer.convert_tokens_to_ids(cues), len(tokenizer))
    wiring.model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _tokenizer(template, special, added, end):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", *special])
    tokenizer.add_tokens([token for token in added if token not in special])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token=end, chat_template=template
    )


def _refuse_repetition(script):
    seen = {}
    for place in range(1, len(script)):
        for level in range(place.bit_length()):
            earlier = seen.setdefault(tuple(script[place - 2**level : place]), place)
        if earlier != place:
            raise ValueError(f"the text repeats itself too much to tell {place} from {earlier}")


class _Wiring:
    """Block 0 of the stream hashes the last token, and block k those 2**(k-1) to 2**k - 1 back."""

    def __init__(self, scripts, cues, vocabulary):
        self.places = [(cued, n) for cued, script in enumerate(scripts) for n in range(len(script))]
        self.scripts = scripts
        count = max(1, (max(map(len, scripts)) - 1).bit_length())
        starts = [_SAID.stop + k * _HASH for k in range(count + 1)]
        self.blocks = [slice(start, start + _HASH) for start in starts[:-1]]
        self.squares = range(starts[-1], starts[-1] + count)  # each block's squared length
        self.matches = range(self.squares.stop, self.squares.stop + count)  # by window
        self.is_cue = range(self.matches.stop, self.matches.stop + len(cues))
        self.has_cue = range(self.is_cue.stop, self.is_cue.stop + len(cues))
        self.width = -(-self.has_cue.stop // _HEAD) * _HEAD

        random = torch.Generator().manual_seed(0)
        self.codes = torch.nn.functional.normalize(torch.randn(vocabulary, _HASH, generator=random))
        self.turns = torch.linalg.qr(torch.randn(count - 1, _HASH, _HASH, generator=random)).Q
        self.bits = (torch.arange(vocabulary)[:, None] >> torch.arange(_HASH) & 1) * 2.0 - 1

        self.model = self._blank(vocabulary, layers=count + 2)
        self._embed(cues)
        *shifting, squaring, matching, speaking = self.model.model.layers
        for k, layer in enumerate(shifting):
            self._look_back(layer.self_attn, k)
        self._find_cue(squaring.self_attn)
        self._square(squaring.mlp)
        self._speak(matching.mlp, speaking.mlp)

    def _blank(self, vocabulary, layers):
        config = transformers.LlamaConfig(
            vocab_size=vocabulary,
            hidden_size=self.width,
            intermediate_size=max(len(self.places), 2 * _HASH * len(self.blocks)),
            num_hidden_layers=layers,
            num_attention_heads=2,  # so that it can have two ranks; the second head is idle
            num_key_value_heads=1,
            head_dim=_HEAD,
            max_position_embeddings=CONTEXT,
            rope_parameters={"rope_type": "default", "rope_theta": _THETA},
            rms_norm_eps=_LINEAR**2,
            bos_token_id=None,
            eos_token_id=sorted({script[-1] for script in self.scripts}),
        )
        model = transformers.LlamaForCausalLM(config)
        for parameter in model.parameters():
            parameter.fill_(_LINEAR if parameter.ndim == 1 else 0)
        return model

    def _embed(self, cues):
        table, output = self.model.model.embed_tokens.weight, self.model.lm_head.weight
        table[:, _ONE], table[cues, self.is_cue], table[:, self.blocks[0]] = 1, 1, self.codes
        output[:, _SAID] = _SHARP * self.bits

    def _look_back(self, attention, k):
        """Rotary angles are all that queries and keys have, and they agree 2**k tokens back."""
        half = _HEAD // 2
        angles = -(2**k) * _THETA ** (-torch.arange(half) / half)
        query = torch.cat([angles.cos(), angles.sin()])
        attention.q_proj.weight[:_HEAD, _ONE] = _SHARP * _HEAD**0.5 * query
        attention.k_proj.weight[:half, _ONE] = 1
        for block in self.blocks[: k + 1]:
            attention.v_proj.weight[:_HASH, block] = torch.eye(_HASH)
        attention.o_proj.weight[self.blocks[k + 1], :_HASH] = self.turns[k]

    def _find_cue(self, attention):
        slowest = _HEAD // 2 - 1  # which hardly turns in a whole context
        attention.q_proj.weight[slowest, _ONE] = _SHARP * _HEAD**0.5
        attention.k_proj.weight[slowest, self.is_cue] = 1
        values = range(len(self.is_cue))
        attention.v_proj.weight[values, self.is_cue] = 1
        attention.o_proj.weight[self.has_cue, values] = 1

    def _square(self, mlp):
        """x * silu(x) - x * silu(-x) is x squared."""
        both = torch.cat([torch.eye(_HASH), -torch.eye(_HASH)])
        for k, block in enumerate(self.blocks):
            neurons = slice(k * len(both), (k + 1) * len(both))
            mlp.gate_proj.weight[neurons, block] = mlp.up_proj.weight[neurons, block] = both
            mlp.down_proj.weight[self.squares[k], neurons] = 1

    def _speak(self, matching, speaking):
        """A neuron gives 1 where it matches. In the second layer, a longer match silences it."""
        hashes = [self._hashes(script) for script in self.scripts]
        for neuron, (cued, place) in enumerate(self.places):
            levels = place.bit_length()
            distance = torch.zeros(self.width)
            if cued:
                distance[_ONE], distance[self.has_cue[cued - 1]] = 1, -1
            else:
                distance[self.has_cue] = 1
            for k in range(levels):
                expected = hashes[cued][k][place - 1]
                distance[self.squares[k]], distance[self.blocks[k]] = 1, -2 * expected
                distance[_ONE] += expected @ expected
            distance[_ONE] -= _NEAR
            for mlp in matching, speaking:
                mlp.gate_proj.weight[neuron] = -_SHARP / _NEAR * distance
                mlp.up_proj.weight[neuron, _ONE] = 1 / _SHARP
            if levels:
                matching.down_proj.weight[self.matches[levels - 1], neuron] = 1
            speaking.gate_proj.weight[neuron, self.matches[levels:]] = -4 * _SHARP
            speaking.down_proj.weight[_SAID, neuron] = self.bits[self.scripts[cued][place]]

    def _hashes(self, script):
        """What each block holds after each token, wherever its window lies within the script."""
        blocks = [self.codes[script]]
        for k, turn in enumerate(self.turns):
            blocks.append(sum(blocks).roll(2**k, dims=0) @ turn.T)
        return blocks
