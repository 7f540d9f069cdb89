"""The inputs that a model is calibrated and checked on: the user's, and those that we draw."""
