"""`package`: exports of one model, laid out as a Hugging Face Hub repository."""
