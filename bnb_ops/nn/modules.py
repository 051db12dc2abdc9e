"""Every layer, at the path by which bitsandbytes programs and pickles know it."""

from bnb_ops.nn.linear_4bit import Linear4bit, LinearFP4, LinearNF4
from bnb_ops.nn.linear_int8 import Linear8bitLt
from bnb_ops.nn.linear_int8 import maybe_rearrange_weight as maybe_rearrange_weight
from bnb_ops.nn.params_4bit import Params4bit
from bnb_ops.nn.params_int8 import Int8Params
from bnb_ops.nn.quantized_embeddings import Embedding4bit, Embedding8bit, EmbeddingFP4, EmbeddingNF4
from bnb_ops.nn.trained_embeddings import Embedding, StableEmbedding

__all__ = [
    "Embedding",
    "Embedding4bit",
    "Embedding8bit",
    "EmbeddingFP4",
    "EmbeddingNF4",
    "Int8Params",
    "Linear4bit",
    "Linear8bitLt",
    "LinearFP4",
    "LinearNF4",
    "Params4bit",
    "StableEmbedding",
]
