"""Read, merge and validate settings. This package does not import torch."""
