"""Bridges to subjects that are not written in torch.

Each turns a function of its framework's arrays into one of tensors, and tells every conversion that it makes.
Reproducers carry a bridge's source, so it imports nothing of ours.
"""
