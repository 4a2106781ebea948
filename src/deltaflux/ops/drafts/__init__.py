"""Draft tokens for speculative decoding: what the delta rule and the convolution share."""
