"""Reference modules that transformers does not have. They are plain PyTorch, and also run in eager."""

from ruda_compile.nn.experts import RoutedExperts, RoutingDetails
from ruda_compile.nn.routing import Routing, balancing_loss

__all__ = ["RoutedExperts", "Routing", "RoutingDetails", "balancing_loss"]
