"""Scores responses. Each reward runs in its own process, so that it can be killed."""
