"""Datasets: the event table, side information, filters, splits and the reading of atomic files."""
