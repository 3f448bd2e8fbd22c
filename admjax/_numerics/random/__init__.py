"""Random bits, and the draws made from them."""
