"""Multi-head attention modules, which hold their own projections, and whole blocks around them."""
