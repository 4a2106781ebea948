"""Layers."""

from deltaflux.nn.cache import GatedDeltaNetCache
from deltaflux.nn.gamma_ssm import GammaSSM
from deltaflux.nn.gated_delta_net import GatedDeltaNet

__all__ = ["GammaSSM", "GatedDeltaNet", "GatedDeltaNetCache"]
