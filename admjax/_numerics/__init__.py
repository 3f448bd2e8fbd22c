"""Array building blocks that know nothing about decision problems."""
