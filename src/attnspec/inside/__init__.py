"""Works on the inside of a module: copies, lively weights, rounding noise, and each layer's output."""
