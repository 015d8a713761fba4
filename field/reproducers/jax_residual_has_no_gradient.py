"""JAX: the log-sum-exp of return_residual has a gradient of zero. The source stops it on purpose, and the
docstring does not say so. This matters only to code that differentiates it, as when chunks are merged."""

import jax
import jax.numpy as jnp
import numpy as np

# With one key and a width of 1, the log-sum-exp is q·k, so its derivative in q is k.
q, k, v = (jnp.full((1, 1, 1, 1), x) for x in (2.0, 3.0, 1.0))
gradient = jax.grad(lambda q: jax.nn.dot_product_attention(q, k, v, return_residual=True)[1].sum())(q)
np.testing.assert_allclose(gradient, k, atol=1e-6)
