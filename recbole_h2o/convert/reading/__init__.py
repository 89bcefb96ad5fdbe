"""Read files and DataFrames into validated columns. Every format uses `reader.Reader`."""
