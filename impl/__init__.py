"""A minimal implementation in torch. Read it in order: attention, multihead, decoder, siglip, train."""
