"""Agents that adapt to the other players as a game goes on."""
