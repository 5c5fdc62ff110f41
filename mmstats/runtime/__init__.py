"""Threads and memory, lazy values, progress bars, parallel fits and files."""
