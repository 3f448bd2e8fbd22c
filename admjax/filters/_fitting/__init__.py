"""What whole sequences say in hindsight: about their hidden states, and about the model."""
