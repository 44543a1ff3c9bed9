"""Reads and writes the files that ablate stores. docs/records.md describes the formats."""
