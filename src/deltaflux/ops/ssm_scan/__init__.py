"""The dense state-space scan: h_t = h_{t-1} + delta_t (A h_{t-1} + B u_t), y_t = C h_t."""
