"""File types and table libraries. Each gives a tree of arrays, and knows nothing of steps."""
