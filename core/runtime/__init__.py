"""Devices, ranks, launching, signals, logging and atomic files."""
