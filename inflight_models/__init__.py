"""What differs between families of models, for the trainer and the embedded server alike."""
