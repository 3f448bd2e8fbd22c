"""Search with no gradient (book, chapter 10)."""
