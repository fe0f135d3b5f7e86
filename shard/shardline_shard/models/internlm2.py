"""InternLM2: Llama under other names. For each KV head, `wqkv` holds its queries, key and value."""

from shardline_shard.layers.attention import Attention
from shardline_shard.layers.block import Block
from shardline_shard.layers.linear import ColumnLinear, Part, RowLinear
from shardline_shard.layers.mlp import MLP
from shardline_shard.models.llama import Llama
from shardline_shard.weights.partitions import Partition


class InternLM2(Llama):
    end_names = "tok_embeddings", "output"

    def layer(self, name: str, index: int) -> Block:
        config, names = self.config, [f"{name}.feed_forward.{w}" for w in ("w1", "w3", "w2")]
        return Block(
            self.rms_norm(f"{name}.attention_norm"),
            self.attention(f"{name}.attention", index),
            self.rms_norm(f"{name}.ffn_norm"),
            MLP(self.context, names, self.width, config.intermediate_size, config.hidden_act),
        )

    def attention(self, name: str, index: int) -> Attention:
        context, heads, bias = self.context, self.heads(index), self.config.bias
        count = self.config.num_key_value_heads
        queries = heads.queries.total // count
        stride = queries + 2 * heads.size

        def part(partition: Partition, offset: int) -> Part:
            """Each KV head's stretch of `partition`, moved to its place in the packed tensor."""
            stretches = (partition.within_block(head, count) for head in range(count))
            moved = (Partition(offset + p.start, offset + p.stop, stride) for p in stretches)
            return f"{name}.wqkv", *(p.in_block(head, count) for head, p in enumerate(moved))

        parts = part(heads.queries, 0), part(heads.kv, queries), part(heads.kv, stride - heads.size)
        qkv = ColumnLinear(context, parts, self.width, bias)
        out = RowLinear(context, f"{name}.wo", heads.queries, self.width, bias)
        return Attention(context, heads, qkv, out, self.rope(index))
