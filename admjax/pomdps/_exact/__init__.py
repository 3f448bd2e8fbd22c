"""Exact value iteration over alpha vectors."""

from .envelope import Envelope
