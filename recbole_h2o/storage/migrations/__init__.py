"""Pure functions that upgrade what earlier releases stored, one module for each format."""
