"""How rows lie in memory, and what a backend must do with them."""
