"""Turns a sweep's findings into sentences, tables, figures and HTML pages."""
