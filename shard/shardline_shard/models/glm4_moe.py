"""GLM-4.5 and its successors: DeepSeek's experts, and attention that rotates half of each head."""

from shardline_shard.layers.norm import HeadNorm
from shardline_shard.models.deepseek_v3 import DeepSeekMoe


class Glm4Moe(DeepSeekMoe):
    rotates_part = True

    def attention_biases(self) -> tuple[bool, bool]:
        return self.config.attention_bias, False

    def head_norms(self, name: str, index: int) -> tuple[HeadNorm, ...]:
        return self.query_and_key_norms(name, index) if self.config.use_qk_norm else ()
