"""Training: loaders, the step loop, trainers and checkpoints."""
