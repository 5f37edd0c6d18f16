"""Baichuan2: transformers' Llama with a normalised head and, in the 13B, ALiBi for rotary positions."""

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

from oslo.checkpoint.vendors.alibi import AlibiDecoderLayer, IdentityRope


class Baichuan2Config(LlamaConfig):
    # Unknown to transformers, whose Auto classes therefore refuse a saved folder and never run it as a plain Llama.
    model_type = "oslo_baichuan2"

    alibi: bool = False


class NormalizedHead(nn.Linear):
    """Each row is scaled to length 1 on its own, so any subset of the rows gives those tokens' logits."""

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, F.normalize(self.weight, dim=-1))


class Baichuan2ForCausalLM(LlamaForCausalLM):
    config_class = Baichuan2Config

    def __init__(self, config: Baichuan2Config) -> None:
        super().__init__(config)
        self.set_output_embeddings(self.get_output_embeddings())
        if config.alibi:
            self.model.rotary_emb = IdentityRope(config.head_dim or config.hidden_size // config.num_attention_heads)
            for index in range(config.num_hidden_layers):
                self.model.layers[index] = AlibiDecoderLayer(config, index)
        self.post_init()

    def set_output_embeddings(self, new_embeddings: nn.Module) -> None:
        # `resize_token_embeddings` hands over a plain Linear.
        if type(new_embeddings) is nn.Linear:
            new_embeddings.__class__ = NormalizedHead
        self.lm_head = new_embeddings
