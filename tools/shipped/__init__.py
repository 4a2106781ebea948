"""Each module's `launches(target, gpu)` gives one operation's kernels, in every configuration that it ships."""
