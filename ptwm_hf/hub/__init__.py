"""The Hugging Face Hub: repos, base models, publishing and the model card."""
