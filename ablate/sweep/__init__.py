"""The stages of a sweep (search, pilot, final runs), and what can be done with its stored runs."""
