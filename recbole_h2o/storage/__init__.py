"""Atomic writes, stored records, format versions and migrations."""
