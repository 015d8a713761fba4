"""The SigLIP loss: two towers' embeddings, a temperature and a bias in, one number out."""
