"""Layers."""

from deltaflux.nn.gated_delta_net import GatedDeltaNet as GatedDeltaNet
from deltaflux.nn.gamma_ssm import GammaSSM as GammaSSM
