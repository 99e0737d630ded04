"""The Hugging Face Hub: reading its repos, converting its cache, finding base models, and pushing with a card."""
