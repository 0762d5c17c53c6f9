"""Parallel corpora, from files to batches."""
