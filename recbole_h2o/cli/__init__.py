"""Parsing and printing. Heavy imports wait inside commands, so that `--help` answers at once."""
