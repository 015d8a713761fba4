"""A loss whose batch is spread over `torch.distributed` ranks."""
