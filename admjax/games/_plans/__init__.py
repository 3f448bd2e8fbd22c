"""Plans and controllers in games with a hidden state (book, chapter 26)."""
