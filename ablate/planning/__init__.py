"""Turns a sweep spec into the list of runs that answer it. Planning writes nothing."""
