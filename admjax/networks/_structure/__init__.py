"""Learning the graph from data, on the host: the book's chapter 5."""
