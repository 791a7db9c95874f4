"""Reference modules that transformers does not have. They are plain PyTorch, and also run in eager."""

from ruda_compile.nn.attention import AttentionOptions, Rotary
from ruda_compile.nn.compressed_attention import (
    CompressedAttentionConfig,
    CompressedSparseAttention,
    HeavilyCompressedAttention,
    LightningIndexer,
)
from ruda_compile.nn.compressed_model import CompressedLayer, CompressedLM, GatedFeedForward
from ruda_compile.nn.compressor import Compressor, Rope
from ruda_compile.nn.encoder_decoder import EncoderDecoder, EncoderDecoderClassifier
from ruda_compile.nn.experts import RoutedExperts, RoutingDetails
from ruda_compile.nn.hyper_connections import HyperConnection, expand_streams, merge_streams
from ruda_compile.nn.routing import Routing, balancing_loss
from ruda_compile.nn.stacks import StackConfig
