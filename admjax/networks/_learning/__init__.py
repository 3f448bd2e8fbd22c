"""Learning the numbers of a given graph from data: the book's chapter 4."""
