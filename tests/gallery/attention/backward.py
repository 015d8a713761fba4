"""Faults that leave the forward pass right."""

from gallery.attention import BACKWARD, HAZARD, fault
from gallery.attention.correct import eager, flash, recomputing, sdpa


@fault(BACKWARD, flash)
class backward_always_causal:
    """The backward pass is always causal."""

    def backward(self, *upstream):
        self.causal = True
        return super().backward(*upstream)


@fault(BACKWARD, flash)
class backward_without_window:
    """The backward pass ignores the window."""

    def backward(self, *upstream):
        self.window = (None, None)
        return super().backward(*upstream)


@fault(BACKWARD, flash)
class backward_default_scale:
    """The backward pass uses the default scale."""

    def backward(self, *upstream):
        self.scale = None
        return super().backward(*upstream)


@fault(BACKWARD, recomputing)
class backward_without_padding:
    """The backward pass ignores the padding."""

    def backward(self, *upstream):
        self.padding = None
        return super().backward(*upstream)


@fault(BACKWARD, flash)
class backward_redraws_dropout:
    """The backward pass draws a dropout mask of its own."""

    def backward(self, *upstream):
        self.drawn = None
        return super().backward(*upstream)


@fault(BACKWARD, flash)
class backward_without_cap_slope:
    """The gradient skips the derivative of the cap."""

    def cap_slope(self):
        return 1


@fault(BACKWARD, flash)
class backward_without_row_term:
    """The gradient of the softmax lacks its second term."""

    def row_term(self, upstream, lse_upstream):
        return -lse_upstream


@fault(HAZARD, recomputing)
class no_gradient_through_lse:
    """The log-sum-exp is differentiable, but its gradient is thrown away."""

    def row_term(self, upstream, lse_upstream):
        return super().row_term(upstream, 0)


@fault(BACKWARD, flash)
class group_gradients_averaged:
    """Shared heads get the mean of their group's gradients, not the sum."""

    def gather(self, gradient):
        return super().gather(gradient) * self.Hkv / self.H


@fault(BACKWARD, flash)
class backward_drops_key_tail:
    """Keys past the last whole tile get no gradient."""

    def gather(self, gradient):
        return super().gather(gradient) * (self.j[:, None] < (self.S // self.tile * self.tile or self.S))


@fault(BACKWARD, recomputing)
class broadcast_bias_gradient_averaged:
    """A broadcast bias gets the mean of its gradients, not the sum."""

    def bias_gradient(self, score_gradient):
        return super().bias_gradient(score_gradient) * self.bias.numel() / score_gradient.numel()


@fault(BACKWARD, sdpa)
class bias_detached:
    """The bias gets no gradient."""

    def prepare(self):
        self.bias = None if self.bias is None else self.bias.detach()


@fault(BACKWARD, eager)
class sinks_detached:
    """The sinks get no gradient."""

    def sink(self):
        return super().sink().detach()


@fault(BACKWARD, sdpa)
class keys_detached:
    """The keys get no gradient."""

    def keys(self):
        return super().keys().detach()


@fault(BACKWARD, recomputing)
class saved_lse_swallows_the_sum:
    """The maximum and the log of the sum are saved as one number, which a large bias rounds."""

    def recomputed(self, scores):
        return (scores - (self.shift(self.top) + self.log_total)).exp()


@fault(BACKWARD, flash)
class backward_in_bfloat16:
    """The recomputed weights are rounded to bfloat16 whatever the dtype."""

    def recomputed(self, scores):
        return super().recomputed(scores).bfloat16().to(scores.dtype)


@fault(BACKWARD, recomputing)
class empty_row_poisons_gradients:
    """A row with no key is zero going forward, and NaN in the gradients of every key."""

    def recomputed(self, scores):
        return (scores - self.top - self.log_total).exp()
