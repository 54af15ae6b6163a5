"""Leak reports: their data, and their forms as text and as a page."""
