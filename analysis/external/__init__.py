"""Scores and checks runs that another program trained, from tables, logs or a `command` sweep."""
