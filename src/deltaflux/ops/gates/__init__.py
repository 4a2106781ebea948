"""The gates of the gated delta rule, from a layer's raw projections."""
