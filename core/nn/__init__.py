"""Linear layers, dropout, embeddings and losses, with their kernels."""
