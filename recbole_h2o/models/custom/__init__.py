"""Custom models: loading their classes, fingerprinting their code, and sending them to other processes."""
