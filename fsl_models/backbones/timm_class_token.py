"""Inference for a vision transformer whose only output is its class token.

The result is timm's, up to rounding. The last block skips the patch tokens' outputs, and the
residual stream is updated in place.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn


def is_class_token_transformer(network: Any) -> bool:
    """Return whether `compute_class_tokens` applies. A subclass may compute anything."""
    from timm.layers.attention import Attention
    from timm.models.vision_transformer import Block, VisionTransformer

    return (
        type(network) is VisionTransformer
        and network.global_pool == "token"
        and network.cls_token is not None
        and all(type(block) is Block for block in network.blocks)
        and type(attention := network.blocks[-1].attn) is Attention
        and getattr(attention, "gate", None) is None
    )


def compute_class_tokens(network: Any, images: Tensor) -> Tensor:
    """Map normalized images [n, 3, h, w] to pooled features [n, d], in eval mode."""
    tokens = network.norm_pre(network._pos_embed(network.patch_embed(images)))
    for block in network.blocks:
        if block is network.blocks[-1]:
            update, tokens = (
                _attend_from_first_token(block.attn, block.norm1(tokens)),
                tokens[:, :1],
            )
        else:
            update = block.attn(block.norm1(tokens))
        _add_residual(tokens, update, block.ls1)
        _add_residual(tokens, block.mlp(block.norm2(tokens)), block.ls2)
    features: Tensor = network.forward_head(network.norm(tokens), pre_logits=True)
    return features


def _add_residual(tokens: Tensor, update: Tensor, layer_scale: Any) -> None:
    if isinstance(layer_scale, nn.Identity):
        tokens.add_(update)
    else:
        tokens.addcmul_(update, layer_scale.gamma)


def _attend_from_first_token(attention: Any, tokens: Tensor) -> Tensor:
    """Return `attention(tokens)[:, :1]` [n, 1, d], for `tokens` [n, t, d]."""
    projections = attention.qkv(tokens).unflatten(2, (3, attention.num_heads, -1))
    queries, keys, values = projections.permute(2, 0, 3, 1, 4)
    outputs = F.scaled_dot_product_attention(
        attention.q_norm(queries[:, :, :1]), attention.k_norm(keys), values
    )
    projected: Tensor = attention.proj(attention.norm(outputs.transpose(1, 2).flatten(2)))
    return projected
