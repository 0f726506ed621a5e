"""What a read is, and the order of its steps, whichever backend does them."""
