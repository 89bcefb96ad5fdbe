"""One reader for each source format. Each returns `RawData`."""
