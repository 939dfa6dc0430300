"""A Hugging Face model, sharded, that scores prefix trees."""
