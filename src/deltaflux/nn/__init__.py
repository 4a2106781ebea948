"""Layers."""

from deltaflux.nn.gated_delta_net import GatedDeltaNet as GatedDeltaNet
