"""Reads a sweep file and its profile, and merges their settings into run configs."""
