"""Generates tokens from a policy, with transformers or vLLM."""
