"""What runs where and when. Pure: no sockets, clock or tensors."""
