"""The public functions on tensors, files and checkpoints. They work with no patch applied."""
