"""What only some sizes of Gemma 4 have: per-layer embeddings, and experts beside the MLP."""

from torch import Tensor

from shardline_shard.layers.context import Context
from shardline_shard.layers.embedding import Embedding
from shardline_shard.layers.experts import Experts
from shardline_shard.layers.linear import ColumnLinear, RowLinear
from shardline_shard.layers.mlp import activation_named
from shardline_shard.layers.norm import HeadNorm, RMSNorm
from shardline_shard.layers.routing import SoftmaxRouter
from shardline_shard.models.interface import Config
from shardline_shard.weights.partitions import split_aligned, whole

# A constant factor before an RMS norm only changes what its epsilon is worth. So where the paper
# divides by the root of n, these norms multiply their epsilon by n.


class PerLayerInputs:
    """For each token, a short vector for each layer: one looked up, plus one projected."""

    def __init__(self, config: Config, context: Context) -> None:
        size, hidden = config.hidden_size_per_layer_input, config.hidden_size
        width, entries = config.num_hidden_layers * size, config.vocab_size_per_layer_input
        self._kernels = context.rank.kernels
        self._table = Embedding(
            context, "embed_tokens_per_layer", entries, width, size**0.5, role="vocabulary"
        )
        parts = [("per_layer_model_projection", whole(width))]
        self._projection = ColumnLinear(context, parts, hidden, bias=False)
        eps, layers = config.rms_norm_eps * hidden, config.num_hidden_layers
        self._norm = HeadNorm(context, "per_layer_projection_norm", size, eps, heads=layers)

    def compute(self, ids: Tensor, embedded: Tensor) -> None:
        self.vectors, [projected] = self._table(ids), self._projection(embedded)
        self._norm(projected)
        self._kernels.add(self.vectors, projected)


class LayerInput:
    """An MLP whose gate multiplies the layer's own vector."""

    def __init__(
        self, config: Config, context: Context, layer: str, index: int, inputs: PerLayerInputs
    ) -> None:
        rank, hidden, eps = context.rank, config.hidden_size, config.rms_norm_eps
        own = split_aligned(config.hidden_size_per_layer_input, rank.index, rank.size)
        self._inputs, self._columns = inputs, own.in_block(index, config.num_hidden_layers)
        self._kernels, self._activation = rank.kernels, activation_named(config.hidden_activation)
        self._gate = ColumnLinear(context, [(f"{layer}.per_layer_input_gate", own)], hidden, False)
        self._down = RowLinear(context, f"{layer}.per_layer_projection", own, hidden, False)
        self.norm = RMSNorm(context, f"{layer}.post_per_layer_input_norm", hidden, 2 * eps)

    def __call__(self, residual: Tensor) -> Tensor:
        [gate] = self._gate(residual)
        vector = self._inputs.vectors[:, self._columns.start : self._columns.stop]
        self._kernels.activate(self._activation, gate, vector, gate)
        return self._down(gate)


class SideExperts(Experts):
    def __init__(self, config: Config, context: Context, layer: str) -> None:
        hidden, count, eps = config.hidden_size, config.num_experts, config.rms_norm_eps
        router = SoftmaxRouter(context, f"{layer}.router.proj", hidden, count, config.top_k_experts)
        inner, activation = config.moe_intermediate_size, config.hidden_activation
        super().__init__(context, f"{layer}.experts", router, hidden, inner, activation)

        self._rank, weights = context.rank, context.weights
        gain, scales = (f"{layer}.router.scale", whole(hidden)), f"{layer}.router.per_expert_scale"
        gains = weights.tensor(lambda stored: stored.read(*gain).float() * hidden**-0.5, hidden)
        self._router_norm = RMSNorm(context, gains, hidden, eps)
        self._norm = RMSNorm(context, f"{layer}.pre_feedforward_layernorm_2", hidden, eps)
        self._result_norms = [
            HeadNorm(context, f"{layer}.post_feedforward_layernorm_{n}", hidden, eps)
            for n in (1, 2)
        ]
        self._scales = weights.floats(
            lambda source: source.checkpoint.read(scales, whole(count)).view(1, count, 1),
            context.rank.dtype, 1, count, 1,
        )  # fmt: skip
        self._chosen_scales = context.workspace.scratch("experts' scales", 1, self.choice.active)

    def add_to(self, residual: Tensor, update: Tensor) -> None:
        """Norms the MLP's whole `update` in place, and adds its own."""
        routed = self.route(self._router_norm(residual, None))
        self._rank.collective.all_reduce(own := self.run(self._norm(residual, None), *routed))
        for norm, each in zip(self._result_norms, (update, own), strict=True):
            norm(each)
        self.kernels.add(update, own)

    def combine(self, results: Tensor, choices: Tensor, weights: Tensor, out: Tensor) -> None:
        scales, by_slot = self._chosen_scales[: len(choices)], weights.view(-1, 1)
        self.kernels.embed(choices, self._scales, 0, scales)
        self.kernels.activate("identity", by_slot, scales, by_slot)
        super().combine(results, choices, weights, out)
