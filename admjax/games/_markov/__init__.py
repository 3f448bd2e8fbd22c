"""Solvers for Markov games (book, chapter 25). All but Shapley's take a simple game too."""
