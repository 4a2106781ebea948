"""The short depthwise convolution that comes before a recurrence."""
