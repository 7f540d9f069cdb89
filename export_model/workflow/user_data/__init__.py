"""`validate --inputs`: comparing a saved export with its source model, on the user's data."""
